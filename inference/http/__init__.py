"""The HTTP routes that are served on the event loop, around Django's handler."""
