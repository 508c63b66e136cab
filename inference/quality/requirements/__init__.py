"""Judges versions by their aliases' requirements, which `registry.releases.requirements` keeps.

`assessments` has two versions evaluated on one data set, `pairing` compares their answers row by
row, in a child process, and `verdicts` holds that against the bounds. `enforcement` lets moves and
canaries go on, or ends them.
"""
