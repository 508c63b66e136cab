"""The admin's Try it page: a form from a signature, one item run, and its result drawn."""
