"""Serves pools that have a Redis of their own."""
