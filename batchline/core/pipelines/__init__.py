"""Reads, checks and steps through pipelines, with no input or output.

`manifest` parses a pipeline into a `graph`. `wiring` and `derive` check that against the steps'
signatures, and `plan` fixes each step to a version. `flow` then moves one request's items through
the plan.
"""
