"""Serves requests to an alias that has a canary or a shadow. No other request comes here."""
