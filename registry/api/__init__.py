"""Serves the management API under /api/v1, with one module of serializers and viewsets a resource.

A viewset validates the request with a serializer, calls the registry's services (which the admin
and the CLI call too), and replies with a TypedDict, mostly from `registry.queries.describe`.
`errors` and `negotiation` also serve the inference API.
"""
