"""A rolling upgrade under load, behind nginx, with a count of the calls that fail."""
