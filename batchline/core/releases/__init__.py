"""Decides how canaries and shadows are routed, compared and rolled back."""
