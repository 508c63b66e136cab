"""/api/v1/models"""

from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options
from registry.api.base import ManagementView
from registry.api.contract import Page, declare
from registry.queries import listing
from registry.queries.describe import ModelData, describe_model
from registry.versions import edits, publish
from registry.versions.resolve import find_model


class NewModel(Options, frozen=True):
    name: str
    description: str = ""


class ModelChanges(Options, frozen=True):
    description: str | None = None
    tags: dict[str, str | None] = {}


class Models(ManagementView):
    @declare(Page[ModelData], query={"tag": list[str]})
    def get(self, request: Request) -> Response:
        """List the models, by name."""
        models = listing.models(request.query_params.getlist("tag"))
        if self.caller.models:
            models = models.filter(name__in=self.caller.models)
        return self.page(models, describe_model)

    @declare({201: ModelData}, body=NewModel)
    def post(self, request: Request) -> Response:
        """Make a model that has no version yet."""
        body = self.read(NewModel)
        self.caller.check_model(body.name)
        model = publish.create_model(body.name, body.description)
        return Response(describe_model(model), 201)


class Model(ManagementView):
    @declare(ModelData)
    def get(self, request: Request, model: str) -> Response:
        """Read a model."""
        return Response(describe_model(find_model(model)))

    @declare(ModelData, body=ModelChanges)
    def patch(self, request: Request, model: str) -> Response:
        """Change a model's description or tags."""
        row, body = find_model(model), self.read(ModelChanges)
        return Response(describe_model(edits.edit_model(row, body.description, body.tags)))

    @declare({204: None})
    def delete(self, request: Request, model: str) -> Response:
        """Delete a model with its versions, files and aliases. Its history is archived."""
        edits.delete_model(find_model(model), self.who)
        return Response(status=204)
