"""Reads the folders, archives and tables that both the client and the server handle."""
