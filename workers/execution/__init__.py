"""Runs one batch through a loaded version. Nothing here knows Redis or Django."""
