"""Divides the models among teams, and says which of them a user or a key reaches."""
