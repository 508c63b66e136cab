"""Lists the converters, by the runtime whose models they convert."""

from workers.optimization.converters import encoders, tables

CONVERTERS = tables.CONVERTERS | encoders.CONVERTERS
