"""Serves HTTP routes on the event loop, without Django's handler.

`routes` defines a request, a reply and a route, and `django_bridge` turns DRF views into routes.
`django_guard` protects the requests that do go to Django. `uvicorn_protocol` and `stalls` limit
what a connection may hold. `fastpath` is an optimisation that a reader can skip.
"""
