"""Runs a worker's two processes: the parent watches the child that runs the models."""
