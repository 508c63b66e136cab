"""Translates a row of named columns to a model's tensor."""
