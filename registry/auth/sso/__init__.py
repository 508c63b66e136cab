"""Logs people in to the admin through an OpenID Connect provider."""
