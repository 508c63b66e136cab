"""MiniLM from text, as an embedder and as a reranker, beside sentence-transformers and Infinity."""
