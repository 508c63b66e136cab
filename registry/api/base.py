"""What every management route does: check the key's models, read JSON, and page a list."""

import codecs
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec
from django.conf import settings
from rest_framework.pagination import LimitOffsetPagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from batchline.codecs.tensors import json_sizes
from batchline.core.config.options import parse_options
from batchline.core.errors import BadRequest, Forbidden, NotFound
from registry.api.access import caller_of
from registry.auth.keys import Caller

T = TypeVar("T")
Moment = Annotated[datetime, msgspec.Meta(tz=True)]
Names = Annotated[tuple[str, ...], msgspec.Meta(max_length=1000)]


class _Pages(LimitOffsetPagination):
    default_limit = 100
    max_limit = 1000


class ManagementView(APIView):
    """A route's `model` is checked against the key before anything is read or looked up."""

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if "model" in kwargs:
            self.caller.check_model(kwargs["model"])

    @property
    def caller(self) -> Caller:
        return caller_of(self.request)

    @property
    def who(self) -> str:
        return f"key:{self.caller.name}"

    def read(self, kind: type[T]) -> T:
        """The body as JSON, whatever its content type says."""
        json_sizes.check_values(self.request.body, settings.BATCHLINE_LIMITS)
        try:
            data = msgspec.json.decode(self.request.body.removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadRequest(f"the body is not valid JSON: {error}") from error
        return parse_options(data, kind)

    def read_if_sent(self, kind: type[T]) -> T:
        """As `read`, where every field has a default. Some clients send an empty form for none."""
        form = self.request.content_type.startswith("multipart/")
        return kind() if form or not self.request.body else self.read(kind)

    def page(self, rows: Any, describe: Callable[[Any], object]) -> Response:
        pages = _Pages()
        shown: Iterable[object] = pages.paginate_queryset(rows, self.request) or ()
        return pages.get_paginated_response([describe(row) for row in shown])


class InstallationView(ManagementView):
    """For what belongs to no one model."""

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if self.caller.models:
            raise Forbidden("this route needs a key that is not limited to some models")


class NoSuchRoute(APIView):
    """Answers as the API does, where Django would send a page."""

    permission_classes = ()

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        raise NotFound(f"no route {request.path[:200]!r}")
