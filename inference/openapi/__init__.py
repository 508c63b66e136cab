"""Writes the OpenAPI schemas of the whole API and of each version.

drf-spectacular reads the management API's viewsets, with the help of `autoschema`. It cannot read
the inference routes, which are not viewsets or whose shapes depend on a version's signature.
`native` and `protocols` list those as `Operation`s, and `hooks` adds them to its result. No schema
is built before one is asked for.
"""
