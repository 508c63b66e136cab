"""Reads and writes the native API's requests, replies and errors."""
