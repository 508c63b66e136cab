"""Serves ordinary POSTs with less work than uvicorn and ASGI take. A reader can skip this package.

It runs the same routes, and replies are the same without it. Only two modules outside it use it:
`batchline/launch/web.py` gives uvicorn `parser.FastPathProtocol` in place of its base class,
`GeneralProtocol`, and the /v2 infer route in `protocols/v2/rest.py` opts in to coalescing.

`parser` takes a request from the socket and writes its reply. `header_cache` parses each distinct
head once, and `body_reader` reads large bodies. `coalescing` groups small concurrent requests, and
`v2_coalescing` submits a group as one request.
"""
