"""Translates texts to tokens, and a model's outputs to labels, spans and vectors."""
