"""Manages a process's resources: durable writes, files in memory and the memory budget."""
