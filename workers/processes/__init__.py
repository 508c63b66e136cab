"""Runs a version in a process of its own, so that it can neither stall nor crash the others.

`process.py` and `instance.py` are the worker's side. `main.py` and `child.py` run in the model's
process, whose Python and packages may differ from the worker's.
"""
