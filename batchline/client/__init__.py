"""Calling a batchline server over HTTP. Nothing here starts Django."""
