"""/api/v1/jobs. Any key may use it, and sees only the jobs that it made."""

from typing import IO, Any, Literal, NotRequired, TypedDict, cast

from django.db.models import QuerySet
from django.http import HttpResponseBase
from django.http.multipartparser import MultiPartParserError
from django.urls import re_path
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import BadRequest, NotFound
from batchline.core.names import parse_ref
from inference.jobs import lifecycle
from inference.jobs.describe import JobData, describe_job
from inference.jobs.downloads import download
from inference.jobs.options import InputFormat, OutputFormat, read_options
from inference.models import Job
from registry.api.base import ManagementView
from registry.api.contract import File, Page, declare

_LISTS = ("keep", "columns", "outputs")


class JobForm(TypedDict):
    model: str
    file: list[File]
    format: NotRequired[OutputFormat]
    input_format: NotRequired[InputFormat]
    keep: NotRequired[list[str]]
    columns: NotRequired[list[str]]
    decimal: NotRequired[Literal[".", ","]]
    outputs: NotRequired[list[str]]
    parameters: NotRequired[str]
    callback_url: NotRequired[str]


class _JobView(ManagementView):
    permission_classes = ()

    def jobs(self) -> QuerySet[Job]:
        jobs = Job.objects.filter(owner=self.caller.id)
        return jobs.filter(model_name__in=self.caller.models) if self.caller.models else jobs

    def find(self, id: str) -> Job:
        job = self.jobs().filter(uid=id).first() if id.isalnum() else None
        if job is None:
            raise NotFound("no such job: it has expired, was deleted, or belongs to another key")
        return job


class Jobs(_JobView):
    @declare(Page[JobData])
    def get(self, request: Request) -> Response:
        """List this key's jobs, newest first."""
        return self.page(self.jobs().order_by("-pk"), describe_job)

    @declare({202: JobData}, form=JobForm)
    def post(self, request: Request) -> Response:
        """Run a file's rows on a version."""
        fields, sent = _read_form(request)
        ref, callback_url = fields.pop("model"), fields.pop("callback_url", "")
        self.caller.check_model(parse_ref(ref).model)
        maker = lifecycle.Maker(
            self.who, self.caller.id, request.headers.get("Idempotency-Key", "")
        )
        job = lifecycle.create_job(ref, sent, read_options(fields), maker, callback_url)
        return Response(describe_job(job), 202, headers={"Location": f"/api/v1/jobs/{job.uid}"})


class OneJob(_JobView):
    @declare(JobData)
    def get(self, request: Request, id: str) -> Response:
        """Show a job and its progress."""
        return Response(describe_job(self.find(id)))

    @declare({204: None})
    def delete(self, request: Request, id: str) -> Response:
        """Stop a job, and delete it with its files."""
        lifecycle.delete(self.find(id))
        return Response(status=204)


class Cancel(_JobView):
    @declare(JobData)
    def post(self, request: Request, id: str) -> Response:
        """Stop a job. A retry goes on from where it stopped."""
        lifecycle.cancel(job := self.find(id))
        return Response(describe_job(job))


class Retry(_JobView):
    @declare({202: JobData})
    def post(self, request: Request, id: str) -> Response:
        """Run a job's failed rows again, or go on with one that was cancelled or failed."""
        lifecycle.retry(job := self.find(id))
        return Response(describe_job(job), 202)


class Output(_JobView):
    @declare(File)
    def get(self, request: Request, id: str) -> HttpResponseBase:
        """Download a job's results."""
        return download(request._request, self.find(id))


def _read_form(request: Request) -> tuple[dict[str, Any], list[tuple[str, IO[bytes]]]]:
    length = request.META.get("CONTENT_LENGTH", "")
    if not (request.content_type.lower().startswith("multipart/form-data") and length.isdecimal()):
        raise BadRequest("expected a multipart form with a Content-Length, and `model` and `file`")
    lifecycle.check_size(int(length))
    try:
        texts, uploads = request._request.POST, request._request.FILES
    except MultiPartParserError as error:
        raise BadRequest(f"the body is not a valid multipart form: {error}") from error
    if "file" in texts:
        raise BadRequest("expected an uploaded file, got text; with curl, write file=@PATH", "file")
    for name in uploads.keys() - {"file"}:
        raise BadRequest("only `file` may be a file", name[:80])
    if "model" not in texts:
        raise BadRequest("name the model, as iris or iris@3", "model")
    fields = {name: texts.getlist(name) if name in _LISTS else texts[name] for name in texts}
    return fields, [(file.name or "", cast(IO[bytes], file)) for file in uploads.getlist("file")]


_JOB = r"jobs/(?P<id>[^/]+)"
_ROUTES = {
    "jobs": Jobs,
    _JOB: OneJob,
    f"{_JOB}/cancel": Cancel,
    f"{_JOB}/retry": Retry,
    f"{_JOB}/output": Output,
}

urlpatterns = [re_path(rf"^{route}/?$", view.as_view()) for route, view in _ROUTES.items()]
