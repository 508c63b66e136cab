"""Translates images to pixels, and a model's outputs to labels and boxes."""
