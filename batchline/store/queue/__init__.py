"""Carries items from web processes to workers, and results back, over Redis streams."""
