"""Converts a version to faster forms, checks and measures each, and registers the best."""
