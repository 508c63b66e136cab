"""Runs pipelines. Each step's items go to its model's queue, as any caller's do."""
