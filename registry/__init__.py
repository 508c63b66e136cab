"""What may be served: models, versions, aliases and keys."""
