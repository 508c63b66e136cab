"""Brings registered models over from an MLflow tracking server. Start at `importer`."""
