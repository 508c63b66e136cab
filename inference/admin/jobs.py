"""Serves the admin's pages for jobs."""

from collections.abc import Callable
from typing import IO, Any, cast

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils import timezone
from django.utils.html import format_html

from batchline.core.errors import BatchlineError
from inference.jobs import lifecycle
from inference.jobs.describe import expiry_of, why_it_waits
from inference.jobs.downloads import download
from inference.jobs.options import read_options
from inference.models import Job
from registry.admin.forms import PageForm
from registry.admin.pages import Pages, badge, moment, one_line, require, url_of, who
from registry.models import Alias


class _ColumnNamesField(forms.CharField):
    def clean(self, value: Any) -> list[str]:
        return [name.strip() for name in super().clean(value).split(",") if name.strip()]


class StartJobForm(PageForm):
    """Asks for a new job's version and options. The view reads the uploaded files itself."""

    model = forms.CharField(
        widget=forms.TextInput({"list": "refs", "autocomplete": "off"}),
        help_text="As iris, iris@staging or iris@3. The job stays on the version that this is now.",
    )
    format = forms.ChoiceField(
        label="Results as",
        choices=[("csv", "CSV"), ("jsonl", "JSON Lines"), ("parquet", "Parquet")],
    )
    keep = _ColumnNamesField(
        label="Columns to keep",
        required=False,
        help_text="Written beside each result. Separate names with commas.",
    )
    outputs = _ColumnNamesField(required=False, help_text="Empty for all.")
    parameters = forms.CharField(required=False, help_text='For every row, as {"top_k": 3}.')
    columns = _ColumnNamesField(
        label="Vector's columns",
        required=False,
        help_text="For a model that takes one vector and does not name its elements: the columns "
        "that fill it, in the model's order. * says that the file has that order.",
    )
    decimal = forms.ChoiceField(
        label="Decimal mark",
        required=False,
        choices=[("", "As the file shows"), (".", "Point: 1.5"), (",", "Comma: 1,5")],
    )
    callback_url = forms.CharField(
        label="Callback URL", required=False, help_text="Is told when the job ends."
    )


@admin.register(Job)
class JobPages(Pages[Job]):
    """Lists, starts, shows, cancels, retries and deletes jobs, and downloads their results."""

    list_title = "Jobs"
    list_display = ["job", "state", "version", "file", "progress", "failed", "by", "created"]
    list_filter = ["status", "model_name"]
    search_fields = ["uid", "model_name", "input_name", "created_by"]
    ordering = ["-pk"]

    def get_urls(self) -> list[URLPattern]:
        views = {"cancel": self.cancel_view, "retry": self.retry_view, "output": self.output_view}
        return [*(self.route(name, view) for name, view in views.items()), *super().get_urls()]

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        initial = {"model": request.GET.get("model", "")}
        form = StartJobForm(request.POST if request.method == "POST" else None, initial=initial)
        if form.is_valid():
            fields = dict(form.cleaned_data)
            ref, callback_url = fields.pop("model"), fields.pop("callback_url")
            uploads = [*request.FILES.getlist("file"), *request.FILES.getlist("folder")]
            sent = [(file.name or "", cast(IO[bytes], file)) for file in uploads]
            maker = lifecycle.Maker(who(request))
            try:
                job = lifecycle.create_job(ref, sent, read_options(fields), maker, callback_url)
            except BatchlineError as error:
                form.refuse(error)
            else:
                self.log_addition(request, job, "Started.")
                return redirect(url_of(job))
        aliases = Alias.objects.order_by("model__name", "name").values_list("model__name", "name")
        refs = [model if name == "live" else f"{model}@{name}" for model, name in aliases[:1000]]
        return self.render(request, "job_add", "Start a job", form=form, refs=refs)

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        job = self.find(request, object_id, self.has_view_or_change_permission(request))
        began, ended = job.started_at, job.ended_at or timezone.now()
        # After a retry, the time since the start includes the pause before it.
        rate = job.done_rows / (ended - began).total_seconds() if began and job.passes == 1 else 0
        left = (job.rows or 0) - job.done_rows
        return self.render(
            request,
            "job",
            f"Job {job.uid[:8]}",
            job=job,
            percent=_percent(job),
            rate=rate,
            ms_left=1000 * left / rate if rate and job.is_open else None,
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


def _percent(job: Job) -> int:
    return 100 * job.done_rows // job.rows if job.rows else 0
