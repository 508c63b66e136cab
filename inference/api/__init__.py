"""Serves the native API, with Django REST framework."""
