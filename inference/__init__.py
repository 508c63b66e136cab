"""Accepting work and handing back results."""
