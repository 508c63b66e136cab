"""Turns speech into text with Whisper models, in a rolling batch of 30-second windows."""
