"""Serves the admin's pages for versions."""

from typing import Any

from django.contrib import admin, messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import filesizeformat
from django.urls import URLPattern, reverse
from django.utils.html import format_html_join

from batchline.core.config.version_config import EDITABLE, MAX_CONFIG_BYTES, VersionConfig
from batchline.core.errors import BatchlineError
from batchline.core.metadata import Registration
from registry.admin.config_form import ConfigForm
from registry.admin.forms import MetadataForm, TrustForm, UploadForm, VersionAboutForm, with_labels
from registry.admin.optimization_page import OptimizeForm
from registry.admin.pages import Pages, badge, moment, one_line, require, url_of, who
from registry.admin.sample_page import sample_page
from registry.admin.starting_point import left_behind, starting_version, uploaded_config
from registry.admin.tag_lists import TagFilter, tags_column
from registry.admin.version_log import log_panel
from registry.admin.version_page import version_page
from registry.artifacts.downloads import file_response
from registry.models import ModelVersion
from registry.models.fields import storable
from registry.queries.search import RefFields
from registry.releases import consequences
from registry.teams.reach import reach_of
from registry.versions import edits, optimizations, samples, uploads
from registry.versions.choices import choices_of, holder_of_files, starting_config
from registry.versions.lineage import set_parent
from registry.versions.metadata import changes_to, metadata_of, set_metadata


@admin.register(ModelVersion)
class VersionPages(Pages[ModelVersion]):
    """Lists, uploads, shows, edits and deletes versions."""

    model_name_field = "model__name"
    list_title = "Versions"
    list_display = [
        "version",
        "state",
        "alias_names",
        tags_column,
        "size",
        "pool",
        "registered",
        "reason",
    ]
    list_filter = ["status", "pool", TagFilter]
    search_fields = ["model__name", "tags"]
    search_refs = RefFields("model__name", ["number"], ["aliases__name"])

    def get_queryset(self, request: HttpRequest) -> QuerySet[ModelVersion]:
        return self.within_reach(request, ModelVersion.brief())

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("edit", self.edit_view),
            self.route("file", self.file_view),
            self.route("optimize", self.optimize_view),
            self.route("stop_optimizing", self.stop_optimizing_view),
            self.route("sample", self.sample_view),
            *super().get_urls(),
        ]

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        post = request.POST if request.method == "POST" else None
        name = request.GET.get("name", "")
        start = self._starting_version(request, name, request.GET.get("from"))
        failed = start and start.status == ModelVersion.Status.FAILED
        if start and failed and "correct" in request.GET and (holder := holder_of_files(start)):
            edit_url = "admin:registry_modelversion_edit"
            return redirect(reverse(edit_url, args=[holder.pk], query={"correct": start.number}))
        form = UploadForm(
            post,
            None if post is None else request.FILES,
            initial={"name": name, "source": choices_of(start).source if start and failed else ""},
            may_trust_code=not uploads.why_untrusted(_may_trust(request)),
            reach=reach_of(request.user),
        )
        config = ConfigForm(starting_config(start) if start else VersionConfig(), post)
        about = MetadataForm(post, initial=metadata_of(start) if start and failed else None)
        if all([form.is_valid(), about.is_valid()]):
            try:
                version = self._register(request, form, config, start, about.cleaned_data)
            except BatchlineError as error:
                config.refuse(error, form)
            else:
                if version:
                    self.log_addition(request, version, "Uploaded.")
                    return redirect(url_of(version))
        title = f"Upload a new version of {start.model}" if start else "Upload a model"
        return self.render(
            request, "upload", title, form=form, config=config, about=about, start=start
        )

    def _starting_version(
        self, request: HttpRequest, name: str, number: str | None
    ) -> ModelVersion | None:
        """Return the version that a form starts from, with as much of it as the user may see."""
        if not (
            self.has_view_or_change_permission(request) and reach_of(request.user).may_use(name)
        ):
            return None
        start = starting_version(name, number)
        if start and self.has_change_permission(request):
            start.error = with_labels(samples.whole_error(start), TrustForm.base_fields)
        return start

    def _register(
        self,
        request: HttpRequest,
        form: UploadForm,
        settings: ConfigForm,
        start: ModelVersion | None,
        metadata: dict[str, Any],
    ) -> ModelVersion | None:
        """Register what a valid form holds. Return None if the form has a warning to show first."""
        given, reach = form.cleaned_data, reach_of(request.user)
        reach.check_model(given["name"])
        file = given["config"].read(MAX_CONFIG_BYTES + 1) if given["config"] else b""
        config = uploaded_config(settings.shown, file, settings.changes())
        typed_name = given["name"] != form.initial["name"]
        if typed_name and not file and (warning := left_behind(given["name"], config)):
            form.warn(warning)
        earlier = starting_version(given["name"]) if typed_name else start
        if earlier and choices_of(earlier).had_example and not given["example"]:
            form.warn(
                f"{earlier} was registered with an example, which gave it its signature. Without "
                "one, the new version's is read from its files, and may differ."
            )
        if not form.goes_ahead:
            return None
        example, keep_rows = given["example"], not given["keep_no_rows"]
        sample = uploads.sample_upload(example, keep_rows, given) if example else None
        return uploads.register_upload(
            given["name"],
            [(file.name, file) for file in given["file"]],
            given["source"],
            config,
            trust_code=uploads.grant_trust(given["trust_code"], _may_trust(request)),
            created_by=who(request),
            reach=reach,
            registration=Registration(sample=sample, team=given.get("team", ""), **metadata),
        )

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        version = self.find(request, object_id, self.has_view_or_change_permission(request))
        about = metadata_of(version) | {"parent": version.parent}
        form = VersionAboutForm(request.POST if request.method == "POST" else None, initial=about)
        require(self.has_change_permission(request) or not form.is_bound)
        if form.is_valid():
            try:
                with transaction.atomic():
                    set_metadata(version, changes_to(version, form.changes))
                    if "parent" in form.changes:
                        set_parent(version, form.changes["parent"], reach_of(request.user))
            except BatchlineError as error:
                form.refuse(error)
                version.refresh_from_db()
            else:
                self.log_change(request, version, "Changed the metrics, params, tags or lineage.")
                return redirect(url_of(version))
        context = version_page(version, reach_of(request.user))
        # A log can hold callers' inputs, and an error training rows, so a viewer sees neither.
        if self.has_change_permission(request):
            context["error"] = with_labels(samples.whole_error(version), TrustForm.base_fields)
            context["log"] = log_panel(version, whole=request.GET.get("log") == "all")
        return self.render(request, "version", str(version), form=form, **context)

    def file_view(self, request: HttpRequest, object_id: int) -> Any:
        # Files may hold training rows, so a viewer does not get them.
        version = self.find(request, object_id, self.has_change_permission(request))
        try:
            return file_response(request, version, request.GET.get("path", ""))
        except BatchlineError as error:
            messages.error(request, str(error))
            return redirect(url_of(version))

    def sample_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        version = self.find(request, object_id, self.has_change_permission(request))
        if (sample := samples.find_sample(version.uid)) is None:
            raise Http404
        title = f"Training sample of {version}"
        return self.render(request, "sample", title, version=version, **sample_page(sample))

    def optimize_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        version = self.find(request, object_id, self._may_optimize(request))
        posted = request.method == "POST"
        form = OptimizeForm(request.POST, request.FILES) if posted else OptimizeForm()
        if form.is_valid():
            try:
                optimizations.request_from_upload(
                    version,
                    form.cleaned_data["data"],
                    form.cleaned_data,
                    may_trust_code=not uploads.why_untrusted(_may_trust(request)),
                    created_by=who(request),
                )
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_change(request, version, "Asked for an optimization.")
                return redirect(url_of(version))
        return self.render(request, "optimize", f"Optimize {version}", version=version, form=form)

    def stop_optimizing_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        version = self.find(request, object_id, self._may_optimize(request))
        for row in version.optimizations.filter(uid=storable(request.POST.get("optimization", ""))):
            optimizations.cancel(row)
        return redirect(url_of(version))

    def _may_optimize(self, request: HttpRequest) -> bool:
        return self.has_add_permission(request) and self.has_view_or_change_permission(request)

    def edit_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        version = self.find(request, object_id, self.has_change_permission(request))
        post = request.POST if request.method == "POST" else None
        # A failed version that was made from this one, whose settings are being corrected.
        failed = self._starting_version(request, version.model.name, request.GET.get("correct", ""))
        as_new = bool(failed) or "_new" in request.POST
        form, config = TrustForm(post), ConfigForm((failed or version).config, post)
        if form.is_valid():
            try:
                changes = config.whole() if failed else config.changes_to(version.config, form)
                in_place = changes.keys() <= EDITABLE and not as_new
                require(in_place or self.has_add_permission(request))
                trust = uploads.grant_trust(form.cleaned_data["trust_code"], _may_trust(request))
                if form.goes_ahead:
                    edited = edits.edit_version(
                        version, changes, trust_code=trust, edited_by=who(request), as_new=as_new
                    )
                    return self._edited(request, version, edited)
            except BatchlineError as error:
                config.refuse(error, form)
        return self.render(
            request,
            "edit",
            f"Correct {failed}" if failed else f"Edit {version}",
            version=version,
            failed=failed,
            as_new=as_new,
            form=form,
            config=config,
            why_untrusted=uploads.why_untrusted(_may_trust(request)),
        )

    def _edited(self, request: HttpRequest, old: ModelVersion, new: ModelVersion) -> HttpResponse:
        if new == old:
            self.log_change(request, old, "Edited.")
            messages.success(request, f"Saved {old}.")
        else:
            self.log_addition(request, new, f"Made from {old}.")
            messages.success(request, f"Made {new} from {old}, which is unchanged.")
        return redirect(url_of(new))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        (version,) = objs
        gone = [f"Version {version}", "Its files, unless another version has them"]
        gone += ["Its prediction log"] * version.log_files.exists()
        return gone, {}, set(), edits.version_needed_by(version)

    def consequences_of_deleting(self, row: ModelVersion) -> list[str]:
        return consequences.of_deleting(row)

    def delete_model(self, request: HttpRequest, obj: ModelVersion) -> None:
        edits.delete_version(obj)

    @admin.display(description="version", ordering="model__name")
    def version(self, version: ModelVersion) -> str:
        return str(version)

    @admin.display(description="status", ordering="status")
    def state(self, version: ModelVersion) -> str:
        return badge(version.status)

    @admin.display(description="aliases")
    def alias_names(self, version: ModelVersion) -> str:
        names = sorted((alias.name,) for alias in version.aliases.all())
        return format_html_join(" ", '<span class="badge alias">{}</span>', names)

    @admin.display(ordering="artifact__size")
    def size(self, version: ModelVersion) -> str:
        return filesizeformat(version.artifact.size) if version.artifact else ""

    @admin.display(ordering="created_at")
    def registered(self, version: ModelVersion) -> str:
        return moment(version.created_at)

    @admin.display(description="why it failed", empty_value="")
    def reason(self, version: ModelVersion) -> str:
        return one_line(version.error)


def _may_trust(request: HttpRequest) -> bool:
    return request.user.has_perm("registry.trust_code")
