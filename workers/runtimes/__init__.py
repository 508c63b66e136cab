"""A file per framework, imported only in the process that loads a model."""
