"""Wire bytes to arrays and back, a file per format."""
