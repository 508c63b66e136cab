"""Lists aliases and moves in the admin, and shows the page on which a move is approved."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string
from django.utils.html import format_html

from batchline.core.errors import BatchlineError
from registry.admin.pages import Pages, ReadOnlyPages, link, moment, one_line, require, url_of, who
from registry.admin.promotion import evidence
from registry.models import Alias, AliasMove
from registry.releases import aliases, approvals
from registry.versions.pools import why_unserved


@admin.register(Alias)
class AliasPages(Pages[Alias]):
    """Lists and removes aliases. An alias's link leads to its model's page."""

    list_title = "Aliases"
    list_display = ["alias", "target", "protection"]
    search_fields = ["model__name", "name"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Alias]:
        return Alias.brief()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        row = self.find(request, object_id, self.has_view_or_change_permission(request))
        return redirect(url_of(row.model))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        return [f"The alias {alias}: its callers will get 404" for alias in objs], {}, set(), []

    def delete_model(self, request: HttpRequest, obj: Alias) -> None:
        aliases.remove_alias(obj.model.name, obj.name, who(request))

    @admin.display(ordering="model__name")
    def alias(self, alias: Alias) -> str:
        return str(alias)

    @admin.display(ordering="protected", empty_value="")
    def protection(self, alias: Alias) -> str:
        return (
            format_html('<span class="badge good">{}</span>', "protected")
            if alias.protected
            else ""
        )

    @admin.display(description="version")
    def target(self, alias: Alias) -> str:
        return link(alias.version, f"{alias.model}@{alias.version.number}")


@admin.register(AliasMove)
class MovePages(ReadOnlyPages[AliasMove]):
    """Lists moves, and lets users approve, reject or withdraw one."""

    list_title = "Alias moves"
    list_display = ["moved", "change", "state", "by", "when", "why"]
    list_filter = ["status", "kind"]
    list_select_related = ["model"]
    ordering = ["-pk"]
    search_fields = ["model__name", "alias", "requested_by", "decided_by", "reason"]

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        aliases.expire_moves()
        user = who(request)
        approver = request.user.has_perm("registry.approve_aliasmove")
        mover = request.user.has_perm("registry.change_alias")
        move = self.find(request, object_id, mover or approver or self.has_view_permission(request))
        if request.method == "POST":
            verdict = request.POST.get("verdict", "").lower()
            require(
                verdict in approvals.VERDICTS and (mover if verdict == "withdraw" else approver)
            )
            try:
                approvals.VERDICTS[verdict](move, user, request.POST.get("comment", ""))
            except BatchlineError as error:
                messages.error(request, str(error))
            return redirect(request.path)
        shown = {}
        if move.status == AliasMove.Status.AWAITING and move.kind != AliasMove.Kind.UNPROTECT:
            alias = aliases.find_alias(move.model, move.alias)
            shown = evidence(alias, move.model.versions.get(number=move.candidate))
        return self.render(
            request,
            "move",
            f"{move.model}@{move.alias}: {move.summary}",
            move=move,
            details=sorted(move.details.items()),
            warmings=move.warmings.all(),
            warning=move.status == AliasMove.Status.PENDING and why_unserved(move.pool),
            may_approve=approver and not approvals.why_not_approver(move, user),
            may_withdraw=mover and approvals.is_requester(move, user),
            **shown,
        )

    @admin.display(description="alias", ordering="model__name")
    def moved(self, move: AliasMove) -> str:
        return f"{move.model}@{move.alias}"

    @admin.display(description="move")
    def change(self, move: AliasMove) -> str:
        return move.summary

    @admin.display(description="status", ordering="status")
    def state(self, move: AliasMove) -> str:
        return render_to_string("admin/registry/parts/move_status.html", {"move": move})

    @admin.display(ordering="requested_by")
    def by(self, move: AliasMove) -> str:
        approved = move.decided_by and move.status == AliasMove.Status.DONE
        return f"{move.requested_by} with {move.decided_by}" if approved else move.requested_by

    @admin.display(ordering="created_at")
    def when(self, move: AliasMove) -> str:
        return moment(move.created_at)

    @admin.display(empty_value="")
    def why(self, move: AliasMove) -> str:
        return one_line(move.cause or move.reason)
