"""Calls a batchline server over HTTP. Nothing here starts Django.

Start at `clients`, which holds the public `Client` and `AsyncClient`.
"""
