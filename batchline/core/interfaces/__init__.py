"""Defines the classes that users subclass, and imports their code."""
