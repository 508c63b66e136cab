"""Reads and writes the Open Inference Protocol, which Triton and KServe speak."""
