"""Wraps what the operating system offers: durable writes and files in memory."""
