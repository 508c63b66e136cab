"""What the runs that test the guarantees share: a model, its callers, and their ledger."""
