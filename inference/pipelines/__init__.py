"""Driving pipelines: each step's items go to its model's queue as any caller's do."""
