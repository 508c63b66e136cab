"""Holds all that batchline keeps in Redis: the queues, the results and the telemetry.

`keys.py` lists the keys. Each change that must be atomic is a Lua script in `lua/`.
"""
