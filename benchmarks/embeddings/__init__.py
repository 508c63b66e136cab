"""MiniLM from text: batchline, plain and optimized, beside sentence-transformers and Infinity."""
