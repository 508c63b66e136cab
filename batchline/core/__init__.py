"""What an item, a signature and a version are. No network, database or clock."""
