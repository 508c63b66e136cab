"""Serves the admin's pages for jobs."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin, messages
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.html import format_html

from batchline.core.errors import BatchlineError
from batchline.core.names import parse_ref
from inference.admin.job_form import StartJobForm, in_form_words, initial_of, uploads_of
from inference.jobs import lifecycle
from inference.jobs.describe import expiry_of, why_it_waits
from inference.jobs.downloads import download
from inference.jobs.options import read_options
from inference.models import Job
from registry.admin.pages import Pages, badge, moment, one_line, require, url_of, who
from registry.models import Alias
from registry.queries.search import RefFields
from registry.teams.reach import reach_of

_FAILED_ROWS_A_PAGE = 50


@admin.register(Job)
class JobPages(Pages[Job]):
    """Lists, starts, shows, cancels, retries and deletes jobs, and downloads their results."""

    model_name_field = "model_name"
    list_title = "Jobs"
    list_display = ["job", "state", "version", "file", "progress", "failed", "by", "created"]
    list_filter = ["status", "model_name"]
    search_fields = ["uid", "model_name", "input_name", "created_by"]
    search_refs = RefFields("model_name", ["version_number"])
    ordering = ["-pk"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return super().get_queryset(request).exclude(owner=Job.EVALUATIONS)

    def get_urls(self) -> list[URLPattern]:
        views = {"cancel": self.cancel_view, "retry": self.retry_view, "output": self.output_view}
        return [*(self.route(name, view) for name, view in views.items()), *super().get_urls()]

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        initial, earlier = {"model": request.GET.get("model", "")}, None
        if pk := request.GET.get("from"):
            earlier = self.find(request, pk, self.has_view_or_change_permission(request))
            initial = initial_of(earlier)
        form = StartJobForm(request.POST if request.method == "POST" else None, initial=initial)
        if form.is_valid():
            try:
                job = _start(request, dict(form.cleaned_data), earlier)
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_addition(request, job, "Started.")
                return redirect(url_of(job))
        rows = reach_of(request.user).filter(Alias.objects.order_by("model__name", "name"))
        aliases = rows.values_list("model__name", "name")
        return self.render(
            request,
            "job_add",
            "Start a job",
            form=form,
            refs=[model if name == "live" else f"{model}@{name}" for model, name in aliases[:1000]],
            earlier=earlier,
            earlier_error=earlier and in_form_words(earlier.error),
        )

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        job = self.find(request, object_id, self.has_view_or_change_permission(request))
        # A retry passes over most rows without running them.
        rate, left = job.rate if job.passes == 1 else None, (job.rows or 0) - job.done_rows
        return self.render(
            request,
            "job",
            f"Job {job.uid[:8]}",
            job=job,
            error=in_form_words(job.error),
            percent=_percent(job),
            rate=rate,
            ms_left=1000 * left / rate if rate and job.status == Job.Status.RUNNING else None,
            **_failures(request, job),
            may_run_again=self.has_add_permission(request) and job.can_retry,
            warning=why_it_waits(job),
            expires_at=expiry_of(job),
            may_change=self.has_change_permission(request),
            may_delete=self.has_delete_permission(request),
        )

    def cancel_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        return self._act(request, object_id, lifecycle.cancel, "Cancelled.")

    def retry_view(self, request: HttpRequest, object_id: int) -> HttpResponse:
        return self._act(request, object_id, lifecycle.retry, "Started again.")

    def output_view(self, request: HttpRequest, object_id: int) -> Any:
        job = self.find(request, object_id, self.has_view_or_change_permission(request))
        try:
            return download(request, job)
        except BatchlineError as error:
            messages.error(request, str(error))
            return redirect(url_of(job))

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        return [f"The {job}, with its input and its results" for job in objs], {}, set(), []

    def delete_model(self, request: HttpRequest, obj: Job) -> None:
        lifecycle.delete(obj)

    def _act(
        self, request: HttpRequest, object_id: int, act: Callable[[Job], None], done: str
    ) -> HttpResponse:
        job = self.find(request, object_id, self.has_change_permission(request))
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        try:
            act(job)
        except BatchlineError as error:
            messages.error(request, str(error))
        else:
            self.log_change(request, job, done)
        return redirect(url_of(job))

    def job(self, job: Job) -> str:
        return job.uid[:8]

    @admin.display(description="status", ordering="status")
    def state(self, job: Job) -> str:
        return badge(job.status)

    def version(self, job: Job) -> str:
        return job.ref

    def file(self, job: Job) -> str:
        return one_line(job.input_name)

    def progress(self, job: Job) -> str:
        counted = f"{job.done_rows:,} of {job.rows:,}" if job.rows else ""
        return format_html('<span class="nowrap">{}</span>', counted)

    def failed(self, job: Job) -> str:
        return format_html('<span class="bad">{}</span>', f"{job.errors:,}") if job.errors else "0"

    def by(self, job: Job) -> str:
        return job.created_by

    @admin.display(ordering="created_at")
    def created(self, job: Job) -> str:
        return moment(job.created_at)


def _start(request: HttpRequest, fields: dict[str, Any], earlier: Job | None) -> Job:
    """Create a job on the uploaded files or the address given, or else on `earlier`'s input."""
    ref, callback_url = fields.pop("model"), fields.pop("callback_url")
    reach_of(request.user).check_model(parse_ref(ref).model)
    options, sent, maker = read_options(fields), uploads_of(request), lifecycle.Maker(who(request))
    if earlier and not (sent or options.input_url):
        return lifecycle.create_job_again(earlier, ref, options, maker, callback_url)
    return lifecycle.create_job(ref, sent, options, maker, callback_url)


def _failures(request: HttpRequest, job: Job) -> dict[str, Any]:
    """Return the page of the job's failed rows that is asked for, or why it cannot be read."""
    if not job.errors:
        return {}
    # It imports Arrow, which a web process otherwise does without.
    from inference.jobs.failed_rows import failed_rows

    page = Paginator(range(job.errors), _FAILED_ROWS_A_PAGE).get_page(request.GET.get("page"))
    try:
        rows = failed_rows(job, page.start_index() - 1, _FAILED_ROWS_A_PAGE)
    except BatchlineError as error:
        return {"unlisted": str(error)}
    listed = [
        row._replace(message=in_form_words(row.message)) if "the option `" in row.message else row
        for row in rows
    ]
    labelled = next((row.column for row in rows if row.column), "")
    return {"page": page, "failed_rows": listed, "labelled": labelled}


def _percent(job: Job) -> int:
    return 100 * job.done_rows // job.rows if job.rows else 0
