"""Serves /api/v1/jobs. Any key may use it, and sees only the jobs that it made."""

from typing import Any, get_args

from django.db.models import QuerySet
from django.http import HttpResponseBase, QueryDict
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import BadRequest, NotFound
from batchline.core.names import parse_ref
from batchline.path_prefix import prefixed
from inference.jobs import lifecycle
from inference.jobs.describe import JobData, describe_job
from inference.jobs.downloads import download
from inference.jobs.options import DateOrder, InputFormat, OutputFormat, read_options
from inference.models import Job
from registry.api.access import caller_of
from registry.api.base import ManagementViewSet, Router
from registry.api.bodies import FORM, has_length, is_form, read_form
from registry.api.fields import TextField, UploadsField
from registry.api.serializers import as_validation_error


class JobFormSerializer(serializers.Serializer[Any]):
    """A form that starts a job. An option that is empty counts as absent."""

    file = UploadsField(required=False)
    model = TextField(error_messages={"required": "name the model, as iris or iris@3"})
    callback_url = TextField(default="")
    from_job = TextField(default="", help_text="A job whose input is used, in place of `file`")
    # The rest are those of `JobOptions`.
    format = serializers.ChoiceField(get_args(OutputFormat), required=False)
    input_format = serializers.ChoiceField(get_args(InputFormat), required=False)
    keep = serializers.ListField(child=TextField(), required=False)
    columns = serializers.ListField(child=TextField(), required=False)
    decimal = serializers.ChoiceField([".", ","], required=False)
    date_order = serializers.ChoiceField(get_args(DateOrder), required=False)
    sheet = TextField(required=False)
    encoding = TextField(required=False)
    input_url = TextField(required=False, help_text="s3://…, in place of `file`")
    output_url = TextField(required=False, help_text="s3://…")
    overwrite = serializers.BooleanField(
        required=False, help_text="Replace what is at that address"
    )
    outputs = serializers.ListField(child=TextField(), required=False)
    parameters = TextField(required=False, help_text="JSON")

    def to_internal_value(self, data: Any) -> Any:
        """Return the first four fields, and all others together as `options`.

        `read_options` validates those, so that the API, the admin and the CLI refuse alike.
        """
        own, options = QueryDict(mutable=True), {}
        for name, values in data.lists():
            if name != "file" and not all(isinstance(value, str) for value in values):
                raise serializers.ValidationError({name[:80]: ["only `file` may be a file"]})
            if name in ("file", "model", "callback_url", "from_job"):
                own.setlist(name, values)
            else:
                many = isinstance(self.fields.get(name), serializers.ListField)
                options[name] = values if many else values[-1]
        try:
            return super().to_internal_value(own) | {"options": read_options(options)}
        except BadRequest as error:
            raise as_validation_error(error) from error

    def validate_model(self, ref: str) -> str:
        """Raise Forbidden if the key may not use the model, before any option is looked at."""
        caller_of(self.context["request"]).check_model(parse_ref(ref).model)
        return ref


@extend_schema(tags=["Jobs"])
class JobViewSet(ManagementViewSet):
    """Starts, follows, stops and deletes the jobs of the calling key."""

    permission_classes = ()
    lookup_field = "id"

    @extend_schema(responses=JobData)
    def list(self, request: Request) -> Response:
        """List this key's jobs, newest first."""
        return self.page(self._jobs().order_by("-pk"), describe_job)

    @extend_schema(request={FORM: JobFormSerializer}, responses={202: JobData})
    def create(self, request: Request) -> Response:
        """Run a file's rows on a version."""
        if not (is_form(request) and has_length(request)):
            raise BadRequest(
                "expected a multipart form with a Content-Length, and `model` and `file`"
            )
        form = self.validated(JobFormSerializer, read_form(request, lifecycle.check_size))
        sent = [(file.name or "", file) for file in form.get("file", ())]
        maker = lifecycle.Maker(
            self.who, self.caller.id, request.headers.get("Idempotency-Key", "")
        )
        ref, options, callback_url = form["model"], form["options"], form["callback_url"]
        if not form["from_job"]:
            job = lifecycle.create_job(ref, sent, options, maker, callback_url)
        elif sent:
            raise BadRequest("give a file or an earlier job, not both", "from_job")
        else:
            earlier = self._find(form["from_job"])
            job = lifecycle.create_job_again(earlier, ref, options, maker, callback_url)
        location = prefixed(f"/api/v1/jobs/{job.uid}")
        return Response(describe_job(job), 202, headers={"Location": location})

    @extend_schema(responses=JobData)
    def retrieve(self, request: Request, id: str) -> Response:
        """Show a job and its progress."""
        return Response(describe_job(self._find(id)))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, id: str) -> Response:
        """Stop a job, and delete it with its files."""
        lifecycle.delete(self._find(id))
        return Response(status=204)

    @extend_schema(request=None, responses=JobData)
    @action(detail=True, methods=["post"])
    def cancel(self, request: Request, id: str) -> Response:
        """Stop a job. A retry goes on from where it stopped."""
        lifecycle.cancel(job := self._find(id))
        return Response(describe_job(job))

    @extend_schema(request=None, responses={202: JobData})
    @action(detail=True, methods=["post"])
    def retry(self, request: Request, id: str) -> Response:
        """Run a job's failed rows again, or go on with one that was cancelled or failed."""
        lifecycle.retry(job := self._find(id))
        return Response(describe_job(job), 202)

    @extend_schema(responses={(200, "*/*"): OpenApiTypes.BINARY})
    @action(detail=True)
    def output(self, request: Request, id: str) -> HttpResponseBase:
        """Download a job's results."""
        return download(request._request, self._find(id))

    def _jobs(self) -> QuerySet[Job]:
        return self.caller.reach.filter(Job.objects.filter(owner=self.caller.id), "model_name")

    def _find(self, id: str) -> Job:
        job = self._jobs().filter(uid=id).first() if id.isalnum() else None
        if job is None:
            raise NotFound("no such job: it has expired, was deleted, or belongs to another key")
        return job


router = Router()
router.register("jobs", JobViewSet, "job")
urlpatterns = router.urls
