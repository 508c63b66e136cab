"""Sums the counts, failures and traces of all processes in Redis."""
