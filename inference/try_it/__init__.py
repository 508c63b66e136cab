"""Implements the admin's Try it page: builds a form, runs one item, and draws its result."""
