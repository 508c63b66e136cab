"""Converts tensors to and from bytes and JSON, for every protocol."""
