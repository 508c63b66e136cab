"""Serves /api/v1/models/{model}/evaluations and /api/v1/models/{model}/datasets."""

from typing import IO, Any, get_args

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import BadRequest
from batchline.core.names import Ref
from batchline.path_prefix import prefixed
from inference.jobs.lifecycle import check_size
from inference.jobs.options import DateOrder, InputFormat
from inference.quality.evaluation import datasets, lifecycle
from inference.quality.evaluation.describe import (
    DatasetData,
    EvaluationData,
    describe_dataset,
    describe_evaluation,
)
from inference.quality.metrics.tasks import TaskKind
from registry.api.base import ManagementViewSet, Router
from registry.api.bodies import FORM, is_form, read_form
from registry.api.fields import MAX_NUMBER, TextField, UploadsField
from registry.api.serializers import StrictFormSerializer, StrictSerializer
from registry.versions.resolve import find_model, resolve


class _OptionsSerializer(serializers.Serializer[Any]):
    label = TextField(required=False, help_text="The column of labels")  # type: ignore[assignment]
    task = serializers.ChoiceField(get_args(TaskKind), required=False)
    output = TextField(required=False, help_text="The output that is the prediction")
    positive = TextField(required=False, help_text="The positive one of two classes")
    classes = serializers.ListField(child=TextField(), required=False)
    parameters = TextField(required=False, help_text="JSON")
    input_format = serializers.ChoiceField(get_args(InputFormat), required=False)
    columns = serializers.ListField(child=TextField(), required=False)
    decimal = serializers.ChoiceField([".", ","], required=False)
    date_order = serializers.ChoiceField(get_args(DateOrder), required=False)
    sheet = TextField(required=False)
    encoding = TextField(required=False)


class NewEvaluationSerializer(StrictSerializer, _OptionsSerializer):
    """A request to evaluate a version on a kept data set. Its options replace the data set's."""

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)
    dataset = TextField()
    by = TextField(required=False, help_text="The column by which the metrics are split")


class EvaluationFormSerializer(StrictFormSerializer, _OptionsSerializer):
    """A form that asks to evaluate a version on a file, or on a kept data set."""

    file_fields = ("file",)

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)
    file = UploadsField(required=False)
    dataset = TextField(default="", help_text="A kept data set, in place of `file`")
    save_as = TextField(default="", help_text="Keep the file as a data set of this name")
    by = TextField(required=False, help_text="The column by which the metrics are split")


class DatasetFormSerializer(StrictFormSerializer, _OptionsSerializer):
    """A form with a labelled file to keep."""

    file_fields = ("file",)

    file = UploadsField()
    name = TextField(default="", help_text="By default, from the file's name")


class EvaluationQuerySerializer(serializers.Serializer[Any]):
    """Narrows the list of evaluations."""

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER, required=False)
    dataset = serializers.CharField(required=False)


@extend_schema(tags=["Evaluations"])
class EvaluationViewSet(ManagementViewSet):
    """Starts, follows and deletes the evaluations of a model's versions."""

    lookup_field = "id"

    @extend_schema(parameters=[EvaluationQuerySerializer], responses=EvaluationData)
    def list(self, request: Request, model: str) -> Response:
        """List a model's evaluations, newest first."""
        query = self.validated_query(EvaluationQuerySerializer)
        return self.page(lifecycle.evaluations_of(find_model(model), **query), describe_evaluation)

    @extend_schema(
        request={"application/json": NewEvaluationSerializer, FORM: EvaluationFormSerializer},
        responses={202: EvaluationData},
    )
    def create(self, request: Request, model: str) -> Response:
        """Run labelled rows on a version, and store the metrics on it."""
        name = find_model(model).name
        if is_form(request):
            body = self.validated(EvaluationFormSerializer, read_form(request, check_size))
        else:
            body = self.validated_body(NewEvaluationSerializer)
        version, sent = resolve(Ref(name, body.pop("version"))), _sent(body)
        row = lifecycle.start(version, sent, body, self.who)
        location = prefixed(f"/api/v1/models/{name}/evaluations/{row.uid}")
        return Response(describe_evaluation(row), 202, headers={"Location": location})

    @extend_schema(responses=EvaluationData)
    def retrieve(self, request: Request, model: str, id: str) -> Response:
        """Read an evaluation, with its progress or its metrics."""
        return Response(describe_evaluation(lifecycle.find_evaluation(find_model(model), id)))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, model: str, id: str) -> Response:
        """Stop an evaluation, and delete it with the metrics that it stored."""
        lifecycle.delete_evaluation(lifecycle.find_evaluation(find_model(model), id))
        return Response(status=204)


@extend_schema(tags=["Evaluations"])
class DatasetViewSet(ManagementViewSet):
    """Keeps, lists and deletes a model's data sets. No route returns their rows."""

    lookup_field = "name"

    @extend_schema(responses=DatasetData)
    def list(self, request: Request, model: str) -> Response:
        """List the data sets that are kept with a model."""
        return self.page(datasets.kept_by(find_model(model)), describe_dataset)

    @extend_schema(request={FORM: DatasetFormSerializer}, responses={201: DatasetData})
    def create(self, request: Request, model: str) -> Response:
        """Keep a labelled file with a model. The same file and options give the same data set."""
        row = find_model(model)
        if not is_form(request):
            raise BadRequest("expected a multipart form, with `file` and `label`")
        form = self.validated(DatasetFormSerializer, read_form(request, check_size))
        sent, name = _sent(form), form.pop("name")
        dataset = datasets.keep_dataset(row, sent, form, self.who, name)
        location = prefixed(f"/api/v1/models/{row.name}/datasets/{dataset.name}")
        return Response(describe_dataset(dataset), 201, headers={"Location": location})

    @extend_schema(responses=DatasetData)
    def retrieve(self, request: Request, model: str, name: str) -> Response:
        """Describe a data set."""
        return Response(describe_dataset(datasets.find_dataset(find_model(model), name)))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, model: str, name: str) -> Response:
        """Delete a data set's rows. Its evaluations and their metrics stay."""
        datasets.delete_dataset(datasets.find_dataset(find_model(model), name))
        return Response(status=204)


def _sent(form: dict[str, Any]) -> list[tuple[str, IO[bytes]]]:
    return [(file.name or "", file) for file in form.pop("file", ())]


router = Router()
router.register("models/(?P<model>[^/]+)/evaluations", EvaluationViewSet, "evaluation")
router.register("models/(?P<model>[^/]+)/datasets", DatasetViewSet, "dataset")
urlpatterns = router.urls
