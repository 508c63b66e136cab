"""Stores the admin's one-time messages."""

from typing import Any

from django.conf import settings
from django.contrib.messages.storage.base import Message
from django.contrib.messages.storage.cookie import CookieStorage
from django.contrib.messages.storage.fallback import FallbackStorage
from django.contrib.messages.storage.session import SessionStorage
from django.http import HttpResponseBase


class _CookieUnderPrefix(CookieStorage):
    """A cookie that other sites on the host neither get nor replace."""

    cookie_name = "batchline_messages"

    def _update_cookie(self, encoded_data: str | None, response: HttpResponseBase) -> None:
        super()._update_cookie(encoded_data, response)  # type: ignore[misc]
        response.cookies[self.cookie_name]["path"] = settings.SESSION_COOKIE_PATH


class MessageStorage(FallbackStorage):
    """Django's storage, except that a page's refresh neither uses up a message nor leaves one."""

    if settings.BATCHLINE_PATH_PREFIX:
        storage_classes = (_CookieUnderPrefix, SessionStorage)

    def update(self, response: HttpResponseBase) -> list[Message] | Any:
        return None if "HX-Request" in self.request.headers else super().update(response)
