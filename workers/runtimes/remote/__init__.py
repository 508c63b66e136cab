"""Runs a version's batches on another server."""
