"""Lists aliases and moves in the admin, and shows the page on which a move is approved."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string
from django.utils.html import format_html

from batchline.core.config.options import parse_options
from batchline.core.errors import BatchlineError
from batchline.core.releases.policies import POLICIES
from registry.admin.confirmation import Consequences
from registry.admin.forms import PageForm
from registry.admin.model_aliases import confirm_action
from registry.admin.pages import Pages, ReadOnlyPages, link, moment, require, url_of, who
from registry.admin.promotion import evidence
from registry.models import Alias, AliasMove
from registry.queries.search import RefFields
from registry.releases import aliases, approvals, consequences
from registry.releases.history import MAX_REASON
from registry.versions.pools import why_unserved


class DecisionForm(PageForm):
    """Asks for the comment that goes with approving, rejecting or withdrawing a move."""

    comment = forms.CharField(
        required=False,
        max_length=MAX_REASON,
        widget=forms.Textarea({"rows": 2, "placeholder": "Optional, for the history"}),
    )


@admin.register(Alias)
class AliasPages(Pages[Alias]):
    """Lists and removes aliases. An alias's link leads to its model's page."""

    model_name_field = "model__name"
    list_title = "Aliases"
    list_display = ["alias", "target", "protection"]
    search_fields = ["model__name", "name"]
    search_refs = RefFields("model__name", ["version__number"], ["name"])

    def get_queryset(self, request: HttpRequest) -> QuerySet[Alias]:
        return self.within_reach(request, Alias.brief())

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        row = self.find(request, object_id, self.has_view_or_change_permission(request))
        return redirect(url_of(row.model))

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Any = None
    ) -> HttpResponse:
        alias = self.find(request, object_id, self.has_delete_permission(request))

        def act(reason: str) -> None:
            aliases.remove_alias(alias.model.name, alias.name, who(request), reason)
            messages.success(request, f"Removed the alias {alias}.")

        return confirm_action(request, alias, "remove", f"Remove {alias}?", "Remove alias", act)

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

    model_name_field = "model__name"
    list_title = "Alias moves"
    list_display = ["moved", "change", "state", "by", "when", "why"]
    list_filter = ["status", "kind"]
    list_select_related = ["model"]
    ordering = ["-pk"]
    search_fields = ["model__name", "alias", "requested_by", "decided_by", "reason", "comment"]
    search_refs = RefFields("model__name", ["from_number", "to_number", "challenger"], ["alias"])

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        aliases.expire_moves()
        user = who(request)
        approver = request.user.has_perm("registry.approve_aliasmove")
        mover = request.user.has_perm("registry.change_alias")
        move = self.find(request, object_id, mover or approver or self.has_view_permission(request))
        may_approve = approver and not approvals.why_not_approver(move, user)
        awaiting = move.status == AliasMove.Status.AWAITING
        shown: dict[str, Any] = {"consequences": Consequences(consequences.of_approval(move))}
        form = DecisionForm(request.POST if request.method == "POST" else None)
        if form.is_bound:
            verdict = request.POST.get("verdict", "").lower()
            require(
                verdict in approvals.VERDICTS and (mover if verdict == "withdraw" else approver)
            )
            approving = verdict == "approve" and may_approve and awaiting
            if shown["consequences"].agreed(form) if approving else form.is_valid():
                try:
                    approvals.VERDICTS[verdict](move, user, form.cleaned_data["comment"])
                except BatchlineError as error:
                    form.refuse(error)
                else:
                    return redirect(request.path)
        if awaiting and move.changes_answers:
            alias = aliases.find_alias(move.model, move.alias)
            shown |= evidence(alias, move.model.versions.get(number=move.candidate))
        if move.status == AliasMove.Status.EVALUATING:
            shown["evaluated"] = move.model.versions.get(number=move.candidate)
        policy = POLICIES.get(move.kind)
        return self.render(
            request,
            "move",
            f"{move.model}@{move.alias}: {move.summary}",
            move=move,
            form=form,
            terms=policy and parse_options(move.details, policy).in_words(),
            warmings=move.warmings.all(),
            warning=move.status in AliasMove.UNDER_WAY and why_unserved(move.pool),
            may_approve=may_approve,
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
        return f"{move.requested_by}, {move.verdict}" if move.verdict else move.requested_by

    @admin.display(ordering="created_at")
    def when(self, move: AliasMove) -> str:
        return moment(move.created_at)

    def why(self, move: AliasMove) -> str:
        return render_to_string("admin/registry/parts/move_why.html", {"move": move})
