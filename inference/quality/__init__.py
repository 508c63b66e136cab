"""Tells whether a model is still right: evaluation, the prediction log, feedback and drift."""
