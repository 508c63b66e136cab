"""Moves aliases, through approvals and gates, and runs canaries and shadows."""
