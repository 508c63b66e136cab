"""Runs Hugging Face models with the transformers library."""
