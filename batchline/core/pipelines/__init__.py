"""Pipelines as pure code: the manifest, its check against signatures, and the flow of items."""
