"""Shows the alias history of deleted models in the admin."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string

from registry.admin.pages import ReadOnlyPages, badge, one_line
from registry.models import ArchivedMove
from registry.queries.search import RefFields


@admin.register(ArchivedMove)
class ArchivePages(ReadOnlyPages[ArchivedMove]):
    """Lists archived moves, which are read-only."""

    model_name_field = "model_name"
    list_title = "Moves of deleted models"
    list_display = ["moved", "change", "state", "by", "decided_by", "when", "why"]
    list_display_links = None
    search_fields = [
        "model_name",
        "alias",
        *(f"entry__{name}" for name in ("requested_by", "decided_by", "reason", "comment")),
    ]
    search_refs = RefFields(
        "model_name",
        [f"entry__{name}" for name in ("previous_version", "version", "challenger")],
        ["alias"],
    )

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        return redirect("admin:registry_archivedmove_changelist")

    @admin.display(description="alias", ordering="model_name")
    def moved(self, row: ArchivedMove) -> str:
        return str(row)

    @admin.display(description="move")
    def change(self, row: ArchivedMove) -> str:
        return str(row.entry["summary"])

    @admin.display(description="status", ordering="status")
    def state(self, row: ArchivedMove) -> str:
        return badge(row.status)

    def by(self, row: ArchivedMove) -> str:
        return str(row.entry["requested_by"])

    @admin.display(empty_value="")
    def decided_by(self, row: ArchivedMove) -> str:
        return row.entry["decided_by"] or ""

    def when(self, row: ArchivedMove) -> str:
        return one_line(row.entry["finished_at"] or "")

    def why(self, row: ArchivedMove) -> str:
        return render_to_string("admin/registry/parts/move_why.html", {"move": row.entry})
