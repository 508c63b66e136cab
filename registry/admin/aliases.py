"""Every alias, and every move. Aliases are moved on their model's page."""

from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from registry import aliases
from registry.admin.pages import Pages, badge, link, moment, one_line, url_of, who
from registry.models import Alias, AliasMove


class _OnModelPage(Pages[Any]):
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        row = self.find(request, object_id, self.has_view_or_change_permission(request))
        return redirect(url_of(row.model))


@admin.register(Alias)
class AliasPages(_OnModelPage):
    list_title = "Aliases"
    list_display = ["alias", "target"]
    search_fields = ["model__name", "name"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Alias]:
        return Alias.brief()

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        return [f"The alias {alias}: its callers will get 404" for alias in objs], {}, set(), []

    def delete_model(self, request: HttpRequest, obj: Alias) -> None:
        aliases.remove_alias(obj.model.name, obj.name, who(request))

    @admin.display(ordering="model__name")
    def alias(self, alias: Alias) -> str:
        return str(alias)

    @admin.display(description="version")
    def target(self, alias: Alias) -> str:
        return link(alias.version, f"{alias.model}@{alias.version.number}")


@admin.register(AliasMove)
class MovePages(_OnModelPage):
    list_title = "Alias moves"
    list_display = ["moved", "change", "state", "by", "when", "reason"]
    list_filter = ["status"]
    list_select_related = ["model"]
    ordering = ["-pk"]
    search_fields = ["model__name", "alias", "requested_by"]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    @admin.display(description="alias", ordering="model__name")
    def moved(self, move: AliasMove) -> str:
        return f"{move.model}@{move.alias}"

    @admin.display(description="move")
    def change(self, move: AliasMove) -> str:
        return move.summary

    @admin.display(description="status", ordering="status")
    def state(self, move: AliasMove) -> str:
        return badge(move.status)

    @admin.display(ordering="requested_by")
    def by(self, move: AliasMove) -> str:
        return move.requested_by

    @admin.display(ordering="created_at")
    def when(self, move: AliasMove) -> str:
        return moment(move.created_at)

    @admin.display(description="why it failed", empty_value="")
    def reason(self, move: AliasMove) -> str:
        return one_line(move.error)
