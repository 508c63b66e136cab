"""Runs TensorFlow SavedModels."""
