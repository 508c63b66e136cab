"""What the registry's admin pages share."""

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from batchline.core.errors import BatchlineError

Row = TypeVar("Row", bound=Model)

if not TYPE_CHECKING:
    # Only django-stubs makes ModelAdmin generic.
    admin.ModelAdmin.__class_getitem__ = classmethod(lambda cls, _: cls)


class Pages(admin.ModelAdmin[Row]):
    """Rows change only through the registry's functions, so no stock form or bulk action saves."""

    actions = None
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    list_title = ""

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"title": self.list_title})

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        try:
            return super().delete_view(request, object_id, extra_context)
        except BatchlineError as error:
            messages.error(request, str(error))
            return redirect(request.path)

    def route(self, name: str, view: Callable[..., HttpResponse]) -> URLPattern:
        """The page `name` of one row."""
        full_name = f"registry_{self.opts.model_name}_{name}"
        return path(f"<int:object_id>/{name}/", self.admin_site.admin_view(view), name=full_name)

    def find(self, request: HttpRequest, object_id: str | int, allowed: bool) -> Row:
        require(allowed)
        row: Row | None = self.get_object(request, str(object_id))
        if row is None:
            raise Http404
        return row

    def render(
        self, request: HttpRequest, template: str, title: str, **context: Any
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = self.admin_site.each_context(request) | {"opts": self.opts, "title": title}
        return TemplateResponse(request, f"admin/registry/{template}.html", shared | context)


def require(allowed: bool) -> None:
    if not allowed:
        raise PermissionDenied


def who(request: HttpRequest) -> str:
    return request.user.get_username()


def url_of(row: Model) -> str:
    return reverse(f"admin:registry_{row._meta.model_name}_change", args=[row.pk])


def link(row: Model, text: object = None) -> SafeString:
    return format_html('<a href="{}">{}</a>', url_of(row), row if text is None else text)


def badge(status: str) -> SafeString:
    return format_html('<span class="badge {0}">{0}</span>', status)


def moment(time: datetime | None) -> str:
    return format_html('<span class="nowrap">{}</span>', f"{time:%Y-%m-%d %H:%M}") if time else ""


def one_line(text: str) -> SafeString:
    """Cut to its column's width; hovering shows more."""
    return format_html('<span class="one-line" title="{0}">{0}</span>', text[:500])
