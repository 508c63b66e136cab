"""Serves /api/v1/models/{model}/feedback and /api/v1/models/{model}/quality."""

from typing import Any, get_args

from django.conf import settings
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.fields import empty
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options, parse_options
from batchline.core.errors import BadRequest
from inference.jobs.lifecycle import check_size
from inference.jobs.options import InputFormat
from inference.quality.feedback import child, labels
from inference.quality.feedback.describe import QualityData, describe_quality
from inference.quality.feedback.label_files import FeedbackFileReply
from registry.api.base import ManagementViewSet, Router
from registry.api.bodies import FORM, is_form, read_form
from registry.api.fields import TextField, TypedField, UploadsField
from registry.api.serializers import StrictFormSerializer, StrictSerializer
from registry.models import ApiKey
from registry.versions.resolve import find_model

_MODEL = "models/(?P<model>[^/]+)"


class _Envelope(Options, frozen=True):
    items: list[Any]


class FeedbackSerializer(StrictSerializer):
    """The true labels of some items."""

    items = TypedField(list[labels.FeedbackItem])

    def run_validation(self, data: Any = empty) -> Any:
        """Check only the envelope, since a bad item fails alone."""
        items = parse_options(data, _Envelope).items
        settings.BATCHLINE_LIMITS.check_items(len(items))
        return {"items": items}


class FeedbackFileSerializer(StrictFormSerializer):
    """A form with a table of labels, and the options to read it."""

    file_fields = ("file",)

    file = UploadsField()
    label = TextField(  # type: ignore[assignment]
        required=False, max_length=256, help_text="The column of labels, by default `label`"
    )
    input_format = serializers.ChoiceField(get_args(InputFormat), required=False)
    decimal = serializers.ChoiceField([".", ","], required=False)
    sheet = TextField(required=False)
    encoding = TextField(required=False)


@extend_schema(tags=["Feedback"])
class FeedbackViewSet(ManagementViewSet):
    """Takes labels from any key that may use the model."""

    permission_classes = ()

    @extend_schema(request=FeedbackSerializer, responses=labels.FeedbackReply)
    @action(detail=False, methods=["post"], url_path=f"{_MODEL}/feedback")
    def send(self, request: Request, model: str) -> Response:
        """Send the true labels of items. A later label replaces an earlier one."""
        row, items = find_model(model), self.validated_body(FeedbackSerializer)["items"]
        return Response(labels.take_items(row, items, self._key))

    @extend_schema(request={FORM: FeedbackFileSerializer}, responses=FeedbackFileReply)
    @action(detail=False, methods=["post"], url_path=f"{_MODEL}/feedback/file")
    def send_file(self, request: Request, model: str) -> Response:
        """Send a table with the columns `request_id`, `id` and `label`."""
        row = find_model(model)
        if not is_form(request):
            raise BadRequest("expected a multipart form with `file`")
        fields = self.validated(FeedbackFileSerializer, read_form(request, check_size))
        if len(sent := fields.pop("file")) != 1:
            raise BadRequest("send one file", "file")
        return Response(child.take_upload(row, sent[0].name, sent[0], fields, self._key))

    @property
    def _key(self) -> str:
        """Return the key whose items an id alone may name, or "" for those of any key."""
        return "" if self.caller.scope == ApiKey.Scope.MANAGE else self.caller.id


@extend_schema(tags=["Feedback"])
class QualityViewSet(ManagementViewSet):
    """Shows the metrics that feedback gives."""

    @extend_schema(responses=QualityData)
    @action(detail=False, url_path=f"{_MODEL}/quality")
    def quality(self, request: Request, model: str) -> Response:
        """Show each version's metrics over time, as they were last computed."""
        return Response(describe_quality(find_model(model), self.caller.may_read_log))

    @extend_schema(request=None, responses=QualityData)
    @quality.mapping.post
    def refresh(self, request: Request, model: str) -> Response:
        """Compute the metrics now, if they are outdated, and show them."""
        child.bring_up_to_date(find_model(model))
        return self.quality(request, model)


router = Router()
router.register("", FeedbackViewSet, "feedback")
router.register("", QualityViewSet, "quality")
urlpatterns = router.urls
