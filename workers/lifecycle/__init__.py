"""Inspects, loads, warms and evicts versions, to match the registry."""
