"""Serves the admin's pages for models."""

from typing import Any

from django.contrib import admin, messages
from django.db import transaction
from django.db.models import Count, OuterRef, Prefetch, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.html import format_html, format_html_join

from batchline.core.errors import BatchlineError
from batchline.core.names import LIVE
from registry.admin.forms import ModelAboutForm
from registry.admin.model_aliases import alias_panels
from registry.admin.pages import RECENT, Pages, badge, moment, one_line, require, url_of, who
from registry.admin.tag_lists import TagFilter, tags_column
from registry.admin.version_page import lineage_rows
from registry.models import Alias, ModelVersion, RegisteredModel, Team
from registry.queries import listing
from registry.queries.search import RefFields
from registry.releases import consequences
from registry.teams.ownership import change_team
from registry.teams.reach import reach_of
from registry.versions import edits
from registry.versions.other_names import change_other_names
from registry.versions.tags import set_tags


@admin.register(RegisteredModel)
class ModelPages(Pages[RegisteredModel]):
    """Lists and deletes models, and shows one's traffic, aliases, versions and history."""

    model_name_field = "name"
    list_title = "Models"
    list_display = [
        "name",
        "alias_targets",
        "newest",
        "version_count",
        tags_column,
        "about",
        "created",
    ]
    list_filter = [TagFilter]
    search_fields = ["name", "description", "tags", "team__name"]
    search_refs = RefFields("name", ["versions__number"], ["aliases__name"])

    def get_queryset(self, request: HttpRequest) -> QuerySet[RegisteredModel]:
        newest = ModelVersion.objects.filter(model=OuterRef("pk")).order_by("-number")[:1]
        return (
            self.within_reach(request, RegisteredModel.objects.select_related("team"))
            .annotate(
                count=Count("versions"),
                newest_number=Subquery(newest.values("number")),
                newest_status=Subquery(newest.values("status")),
            )
            .prefetch_related(Prefetch("aliases", Alias.brief()))
            .order_by("name")
        )

    def get_list_display(self, request: HttpRequest) -> Any:
        name, *others = self.list_display
        return [name, *["team_name"] * Team.objects.exists(), *others]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("registry.add_modelversion")

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        # A model begins with its first version.
        return redirect("admin:registry_modelversion_add", preserve_request=True)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        model = self.find(request, object_id, self.has_view_or_change_permission(request))
        names = [row.name for row in model.other_names.all()]
        about = {"description": model.description, "tags": model.tags, "other_names": names}
        post, reach = request.POST if request.method == "POST" else None, reach_of(request.user)
        form = ModelAboutForm(post, initial=about, model=model, reach=reach)
        edited = "description, tags and other names"
        if "shared_with" in form.fields:
            edited = "description, tags, other names and teams"
        require(self.has_change_permission(request) or not form.is_bound)
        if form.is_valid():
            try:
                with transaction.atomic():
                    if (wanted := form.changes.get("other_names")) is not None:
                        gone = [name for name in names if name not in wanted]
                        change_other_names(model, who(request), wanted, gone, reach)
                    if teams := form.changes.keys() & {"team", "shared_with"}:
                        asked = {name: form.changes[name] for name in teams}
                        change_team(model, reach, who(request), **asked)
                    if "tags" in form.changes:
                        set_tags(model, form.changes["tags"], replace=True)
                    if "description" in form.changes:
                        model.set_description(form.changes["description"])
            except BatchlineError as error:
                form.refuse(error)
                model.refresh_from_db()
            else:
                self.log_change(request, model, f"Changed the {edited.replace(' and ', ' or ')}.")
                messages.success(request, f"Saved the {edited}.")
                return redirect(url_of(model))
        live = ModelVersion.objects.filter(model=model, aliases__name=LIVE).first()
        return self.render(
            request,
            "model",
            model.name,
            model=model,
            tab="overview",
            form=form,
            invitation=f"Change the {edited}",
            other_names=names,
            name_changes=listing.name_changes(model.name)[:RECENT],
            team_changes=listing.team_changes(model.name)[:RECENT],
            live=live,
            lineage=lineage_rows(live, reach) if live else [],
            versions=ModelVersion.brief().filter(model=model)[:RECENT],
            **alias_panels(request, model),
        )

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        (model,) = objs
        gone = [
            f"Model {model}; its history is kept among the archived moves",
            f"All its versions ({model.count}) and their files",
        ]
        if model.versions.exclude(log_files=None).exists():
            gone.append("Their prediction logs")
        gone += [f"The data set {each.name}" for each in model.datasets.filter(kept=True)]
        gone += [f"The alias {alias}" for alias in model.aliases.all()]
        gone += [f"The other name {name}" for name in model.other_names.all()]
        lacking = set() if request.user.has_perm("registry.delete_modelversion") else {"version"}
        return gone, {}, lacking, edits.model_needed_by(model)

    def consequences_of_deleting(self, row: RegisteredModel) -> list[str]:
        return consequences.of_deleting(row)

    def delete_model(self, request: HttpRequest, obj: RegisteredModel) -> None:
        edits.delete_model(obj, who(request))

    @admin.display(description="team", ordering="team__name", empty_value="")
    def team_name(self, model: RegisteredModel) -> str:
        return one_line(model.team.name) if model.team else ""

    @admin.display(description="aliases")
    def alias_targets(self, model: RegisteredModel) -> str:
        pairs = [(alias.name, alias.version.number) for alias in model.aliases.all()]
        return format_html_join(" ", '<span class="badge alias">{} → {}</span>', pairs)

    @admin.display(description="newest version")
    def newest(self, model: Any) -> str:
        if model.newest_number is None:
            return ""
        return format_html("{} {}", model.newest_number, badge(model.newest_status))

    @admin.display(description="versions", ordering="count")
    def version_count(self, model: Any) -> int:
        return int(model.count)

    @admin.display(description="description", empty_value="")
    def about(self, model: RegisteredModel) -> str:
        return one_line(model.description)

    @admin.display(ordering="created_at")
    def created(self, model: RegisteredModel) -> str:
        return moment(model.created_at)
