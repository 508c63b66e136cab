"""Jobs: a file goes in, its rows run as background items, and a file of results comes out."""
