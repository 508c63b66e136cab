"""Serves ordinary POSTs with less work than ASGI takes. Replies are the same without it."""
