"""Provides the template tags that put live traffic on the admin's pages."""
