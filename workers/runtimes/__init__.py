"""Holds a runtime for each framework. Each is imported only by a process that loads its models."""
