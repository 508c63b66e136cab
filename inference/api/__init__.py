"""Serves the native API (`/api/v1`), with Django REST framework.

Start at `views.PredictView`. It parses the body (`bodies`), validates it (`serializers`) and calls
`submit`.
"""
