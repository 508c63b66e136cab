"""Panels that the admin's templates take from the inference app."""
