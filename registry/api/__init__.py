"""The management API, and the DRF pieces that the inference API shares with it."""
