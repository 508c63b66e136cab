"""Inspects a new version: completes its config, runs its examples and tests its batching."""
