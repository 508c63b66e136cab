"""Converts neural networks. The worker imports this file, and no other here."""

from workers.optimization.interface import ConverterKind

CONVERTERS: dict[str, ConverterKind] = {}
