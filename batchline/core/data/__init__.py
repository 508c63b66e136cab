"""Describes, checks and batches items: tensors, signatures and blocks."""
