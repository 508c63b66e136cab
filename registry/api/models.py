"""/api/v1/models"""

from django.db.models import Prefetch
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.options import Options
from registry import edits, publish
from registry.api.base import ManagementView
from registry.describe import describe_model
from registry.models import Alias, RegisteredModel
from registry.resolve import find_model


class NewModel(Options, frozen=True):
    name: str
    description: str = ""


class ModelChanges(Options, frozen=True):
    description: str


class Models(ManagementView):
    def get(self, request: Request) -> Response:
        models = RegisteredModel.objects.prefetch_related(Prefetch("aliases", Alias.brief()))
        if self.caller.models:
            models = models.filter(name__in=self.caller.models)
        return self.page(models, describe_model)

    def post(self, request: Request) -> Response:
        body = self.read(NewModel)
        self.caller.check_model(body.name)
        model = publish.create_model(body.name, body.description)
        return Response(describe_model(model), 201)


class Model(ManagementView):
    def get(self, request: Request, model: str) -> Response:
        return Response(describe_model(find_model(model)))

    def patch(self, request: Request, model: str) -> Response:
        row = find_model(model)
        row.set_description(self.read(ModelChanges).description)
        return Response(describe_model(row))

    def delete(self, request: Request, model: str) -> Response:
        edits.delete_model(find_model(model))
        return Response(status=204)
