"""Stores the admin's one-time messages."""

from typing import Any

from django.contrib.messages.storage.base import Message
from django.contrib.messages.storage.fallback import FallbackStorage
from django.http import HttpResponseBase


class MessageStorage(FallbackStorage):
    """Django's storage, except that a page's refresh neither uses up a message nor leaves one."""

    def update(self, response: HttpResponseBase) -> list[Message] | Any:
        return None if "HX-Request" in self.request.headers else super().update(response)
