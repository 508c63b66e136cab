"""Reads and writes the formats of Cohere, vLLM and TEI for reranking, embedding and tokenizing.

An option that would change the answer is either honoured or refused, never ignored.
"""
