"""Serves ordinary POSTs with less work than uvicorn and ASGI take. A reader can skip this package.

Replies are the same without it. Only `batchline/launch/web.py` uses it, by giving uvicorn
`parser.FastPathProtocol` in place of its base class, `GeneralProtocol`.

`parser` takes a request from the socket and writes its reply. `header_cache` parses each distinct
head once, and `body_reader` reads large bodies. `coalescing` groups small concurrent requests, and
`joining` has a group decoded and checked in one pass, by `native` or `v2`.
"""
