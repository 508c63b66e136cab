"""Runs the models of tables that `batchline optimize` has converted, whole or in part."""
