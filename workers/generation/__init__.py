"""Rolling batches: sequences join and leave a running batch at every tick."""
