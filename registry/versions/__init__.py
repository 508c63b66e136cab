"""Publishes, edits, resolves and deletes versions."""
