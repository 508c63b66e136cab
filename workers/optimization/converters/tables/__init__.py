"""Converts scikit-learn's models and boosters. The worker imports this file, and no other here."""

from workers.optimization.interface import ConverterKind

CONVERTERS: dict[str, ConverterKind] = {}
