"""Keeps the results that callers read later: stored requests and streamed tokens."""
