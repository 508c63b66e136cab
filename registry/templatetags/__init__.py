"""Provides the template tags and filters of the registry's admin pages."""
