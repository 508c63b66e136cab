"""Gives each version the Python and the packages that it was made with."""
