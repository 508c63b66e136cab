"""Identifies callers and admin users: API keys, groups and log-in limits."""
