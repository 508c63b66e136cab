"""Provides the base class and the helpers that the admin's pages share."""

import hashlib
import re
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

from django.apps import apps
from django.contrib import admin, messages
from django.contrib.auth.decorators import permission_required
from django.core.exceptions import BadRequest, PermissionDenied
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from batchline.core.errors import BatchlineError
from registry.admin_site import PAGES
from registry.queries.search import RefFields, search
from registry.teams.reach import reach_of

Row = TypeVar("Row", bound=Model)
View = Callable[..., HttpResponse]

# Rows in a panel that links to the whole list.
RECENT = 15
_ROW_ROUTE = re.compile(r"(\w+)/(\w+)/<int:pk>/")

if not TYPE_CHECKING:
    # Only django-stubs makes ModelAdmin generic.
    admin.ModelAdmin.__class_getitem__ = classmethod(lambda cls, _: cls)


class TeamRules(admin.ModelAdmin[Row]):
    """Keeps a ModelAdmin's rows from the users of other teams.

    By default the rows are the installation's, and only for those who reach every model. Rows that
    belong to models need `model_name_field`. Any others need `is_divided` and a `get_queryset`.
    """

    # The path from a row to its model's name.
    model_name_field = ""
    is_divided = False

    def get_queryset(self, request: HttpRequest) -> QuerySet[Row]:
        return self.within_reach(request, super().get_queryset(request))

    def within_reach(self, request: HttpRequest, rows: QuerySet[Row]) -> QuerySet[Row]:
        if self.model_name_field:
            return reach_of(request.user).filter(rows, self.model_name_field)
        return rows if self._is_open(request) else rows.none()

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_view_permission(request, obj) and self._is_open(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return super().has_add_permission(request) and self._is_open(request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_change_permission(request, obj) and self._is_open(request)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_delete_permission(request, obj) and self._is_open(request)

    def _is_open(self, request: HttpRequest) -> bool:
        return bool(self.model_name_field or self.is_divided or reach_of(request.user).everything)


class Pages(TeamRules[Row]):
    """The base of every ModelAdmin here, whose pages each have their own form and template.

    Rows change only through the registry's functions, so Django's stock forms and bulk actions are
    not used.
    """

    actions = None
    list_per_page = 50
    show_facets = admin.ShowFacets.NEVER
    list_title = ""
    # With these, a search finds `wine@2` and `wine@live`.
    search_refs: RefFields | None = None

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Row], search_term: str
    ) -> tuple[QuerySet[Row], bool]:
        try:
            return search(queryset, search_term, self.search_fields, self.search_refs), False
        except BatchlineError as error:
            messages.error(request, str(error))
            return queryset.none(), False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if "%00" in request.GET.urlencode():
            # Django would pass it to the database, and PostgreSQL raises.
            raise BadRequest("a filter cannot hold a NUL character")
        context = {"title": self.list_title, "reach": reach_of(request.user)}
        return super().changelist_view(request, context)

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        row = self.get_object(request, object_id) if request.method == "POST" else None
        if row and self.has_delete_permission(request, row):
            doomed = self.get_deleted_objects([row], request)[0]
            if not is_as_shown(request, doomed):
                return redirect(request.path)
        try:
            return super().delete_view(request, object_id, extra_context)
        except BatchlineError as error:
            messages.error(request, str(error))
            return redirect(request.path)

    def render_delete_form(self, request: HttpRequest, context: dict[str, Any]) -> HttpResponse:
        context["consequences"] = self.consequences_of_deleting(context["object"])
        context["shown"] = digest_of(context["deleted_objects"])
        return super().render_delete_form(request, context)

    def consequences_of_deleting(self, row: Row) -> list[str]:
        """Return what deleting the row does besides deleting things, for the page that asks."""
        return []

    def route(self, name: str, view: View) -> URLPattern:
        """Return the URL pattern of an extra page, `name`, that each row has."""
        full_name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(f"<int:object_id>/{name}/", self.admin_site.admin_view(view), name=full_name)

    def find(self, request: HttpRequest, object_id: str | int, allowed: bool) -> Row:
        """Return the row. Raise PermissionDenied unless `allowed`, and Http404 if it is missing."""
        require(allowed)
        row: Row | None = self.get_object(request, str(object_id))
        if row is None:
            raise Http404
        return row

    def render(
        self, request: HttpRequest, template: str, title: str, **context: Any
    ) -> HttpResponse:
        name = f"admin/{self.opts.app_label}/{template}.html"
        return render(request, name, title, opts=self.opts, **context)


class ReadOnlyPages(Pages[Row]):
    """The pages of history rows, which nobody may add, change or delete in the admin."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


def page(route: str, name: str, permission: str, filters: bool = False) -> Callable[[View], View]:
    """Serve a view at /admin/ROUTE, as `admin:NAME`, to staff who have the permission.

    If the route has a `<str:ref>`, or begins with `APP/TABLE/<int:pk>/`, that must be within the
    user's reach. Any other page is only for those who reach every model, unless it `filters` what
    it shows by their reach.
    """
    table = _ROW_ROUTE.match(route)

    def add(view: View) -> View:
        @wraps(view)
        def within_reach(request: HttpRequest, **parts: Any) -> HttpResponse:
            reach = reach_of(request.user)
            if table:
                rows = apps.get_model(table[1], table[2])._default_manager.only("pk")
                field = "name" if table[2] == "registeredmodel" else "model__name"
                get_object_or_404(reach.filter(rows, field), pk=parts["pk"])
            elif "ref" not in parts:
                require(filters or reach.everything)
            elif not reach.may_use(parts["ref"].partition("@")[0]):
                raise Http404
            return view(request, **parts)

        guarded = permission_required(permission, raise_exception=True)(within_reach)
        PAGES.append(path(route, admin.site.admin_view(guarded), name=name))
        return view

    return add


def render(request: HttpRequest, template: str, title: str, **context: Any) -> HttpResponse:
    request.current_app = admin.site.name
    shared = admin.site.each_context(request) | {"title": title}
    return TemplateResponse(request, template, shared | context)


def digest_of(doomed: object) -> str:
    """Return what a page that lists things to delete sends back, as its hidden field `shown`."""
    return hashlib.sha256(repr(doomed).encode()).hexdigest()


def is_as_shown(request: HttpRequest, doomed: object) -> bool:
    """Return whether a post would delete what its page listed. If not, leave a message."""
    digest = digest_of(doomed)
    if request.POST.get("shown", digest) != digest:
        messages.warning(request, "Nothing was deleted: this list has changed since you saw it.")
        return False
    return True


def require(allowed: bool) -> None:
    """Raise PermissionDenied unless `allowed`."""
    if not allowed:
        raise PermissionDenied


def who(request: HttpRequest) -> str:
    """Return the user's name, as the history records it."""
    return request.user.get_username()


def url_of(row: Model) -> str:
    return reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_change", args=[row.pk])


def link(row: Model, text: object = None) -> SafeString:
    return format_html('<a href="{}">{}</a>', url_of(row), row if text is None else text)


def badge(status: str) -> SafeString:
    return format_html('<span class="badge {0}">{0}</span>', status)


def moment(time: datetime | None) -> str:
    """Format a time for a list's column, to the minute."""
    return format_html('<span class="nowrap">{}</span>', f"{time:%Y-%m-%d %H:%M}") if time else ""


def one_line(text: str) -> SafeString:
    """Return HTML that cuts the text to its column's width, and shows more on hover."""
    return format_html('<span class="one-line" title="{0}">{0}</span>', text[:500])
