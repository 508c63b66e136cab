"""Measures and budgets the memory of a worker's models, on the host and on its GPU."""
