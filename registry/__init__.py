"""The Django app that records what may be served: models, versions, aliases and API keys."""
