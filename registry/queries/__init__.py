"""Reads the registry as plain data, for the management API and the CLI."""
