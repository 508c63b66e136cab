"""Converts the bytes of each wire format to arrays and items, and results back to bytes."""
