"""Generates text by continuous batching, which the docs call a rolling batch.

A tick is one call of the model that advances every running sequence. Sequences join and leave the
batch between ticks.
"""
