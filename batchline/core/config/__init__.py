"""Parses and checks a version's config, and the options of each runtime."""
