"""MiniLM from text: batchline, plain and optimized, beside sentence-transformers and Infinity.

`benchmarks.rerank` uses the same texts, callers and set-up of Infinity.
"""
