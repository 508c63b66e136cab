"""Every Redis key, script and expiry."""
