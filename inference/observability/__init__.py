"""Reports health, metrics, traffic, failures and traces."""
