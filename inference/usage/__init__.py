"""Records and reports use by key and by team, and caps what their jobs store."""
