"""Decides whether two releases may run side by side, as they do during a rolling upgrade."""
