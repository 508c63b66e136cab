"""Defines the authentication backend of the sessions that single sign-on starts."""

from typing import Any

from django.contrib.auth.backends import ModelBackend


class SsoBackend(ModelBackend):
    """Finds a session's user and their permissions as Django does, but accepts no password.

    A session names its backend, and ends if the settings no longer list that one. Turning off
    passwords or single sign-on therefore ends the sessions that it started.
    """

    def authenticate(self, *args: Any, **credentials: Any) -> None:
        return None
