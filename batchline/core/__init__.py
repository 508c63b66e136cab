"""Defines items, signatures, versions and their configs, which every other package builds on.

Nothing here uses the network, a database, Redis, Django or a clock. Only `system` and
`interfaces.user_code` touch files or keep state for the process; the rest computes on the values
that it is given.
"""
