"""OpenAPI schemas of the whole API and of each version. Only `views` is imported at start-up."""
