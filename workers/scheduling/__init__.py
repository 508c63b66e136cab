"""Chooses which queue a worker serves next, and how much of it."""
