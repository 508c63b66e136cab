"""Reads and writes the formats of DJL Serving."""
