"""/api/v1/models/{name}/versions"""

from typing import Any, TypedDict

from django.http import QueryDict
from django.http.multipartparser import MultiPartParserError
from django.utils.datastructures import MultiValueDict
from msgspec import ValidationError, convert
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options
from batchline.core.config.version_config import MAX_CONFIG_BYTES, parse_config, read_yaml
from batchline.core.errors import BadRequest
from batchline.core.names import Ref, check_name
from registry.api.base import ManagementView
from registry.api.contract import File, Page, declare
from registry.models import ModelVersion
from registry.queries import listing
from registry.queries.describe import (
    VersionData,
    VersionSummary,
    describe_version,
    summarize_version,
)
from registry.versions import edits, uploads
from registry.versions.lineage import Lineage, lineage_of
from registry.versions.resolve import find_model, find_version


class VersionForm(TypedDict, total=False):
    file: list[File]
    path: list[str]
    config: str
    source: str
    origin: str
    trust_code: bool


_FIELDS = tuple(VersionForm.__annotations__)


class NewVersion(Options, frozen=True):
    source: str = ""
    config: Any = None
    origin: str = ""
    trust_code: bool = False


class VersionChanges(Options, frozen=True):
    config: dict[str, Any] = {}
    trust_code: bool = False
    new_version: bool = False
    tags: dict[str, str | None] | None = None
    parent: str | None = None


class Versions(ManagementView):
    @declare(Page[VersionSummary], query={"tag": list[str]})
    def get(self, request: Request, model: str) -> Response:
        """List a model's versions, newest first."""
        versions = listing.versions(model, request.query_params.getlist("tag"))
        return self.page(versions, summarize_version)

    @declare({202: VersionData}, body=NewVersion, form=VersionForm)
    def post(self, request: Request, model: str) -> Response:
        """Register the next version. It is pending until a worker has tried it."""
        check_name(model, "model")
        if request.content_type.lower().startswith("multipart/form-data"):
            body, files = _read_form(request)
        else:
            body, files = self.read(NewVersion), []
        version = uploads.register_upload(
            model,
            files,
            body.source,
            parse_config(body.config),
            trust_code=uploads.grant_trust(body.trust_code, self.caller.may_trust_code),
            created_by=self.who,
            origin=body.origin,
            check_model=self.caller.check_model,
        )
        return _accepted(version)


class Version(ManagementView):
    @declare(VersionData)
    def get(self, request: Request, model: str, number: str) -> Response:
        """Read a version."""
        return Response(describe_version(_find(model, number)))

    @declare({200: VersionData, 202: VersionData}, body=VersionChanges)
    def patch(self, request: Request, model: str, number: str) -> Response:
        """Change a version, or make a new one on its files."""
        version, body = _find(model, number), self.read(VersionChanges)
        trust_code = uploads.grant_trust(body.trust_code, self.caller.may_trust_code)
        edited = edits.edit_version(
            version,
            body.config,
            trust_code=trust_code,
            edited_by=self.who,
            check_model=self.caller.check_model,
            as_new=body.new_version,
            tags=body.tags,
            parent=body.parent,
        )
        return Response(describe_version(edited)) if edited == version else _accepted(edited)

    @declare({204: None})
    def delete(self, request: Request, model: str, number: str) -> Response:
        """Delete a version that nothing uses."""
        edits.delete_version(_find(model, number))
        return Response(status=204)


class VersionLineage(ManagementView):
    @declare(Lineage)
    def get(self, request: Request, model: str, number: str) -> Response:
        """Read where a version came from, and what was made from it."""
        return Response(lineage_of(_find(model, number), self.caller.may_use))


def _find(model: str, number: str) -> ModelVersion:
    return find_version(Ref(find_model(model).name, int(number)))


def _accepted(version: ModelVersion) -> Response:
    location = f"/api/v1/models/{version.model.name}/versions/{version.number}"
    return Response(describe_version(version), 202, headers={"Location": location})


def _read_form(request: Request) -> tuple[NewVersion, list[tuple[str, uploads.Upload]]]:
    fields, files = _parse_form(request)
    for name in [*fields, *files]:
        if name not in _FIELDS:
            raise BadRequest(f"unknown field; expected {', '.join(_FIELDS)}", name[:80])
        if name in files and name not in ("file", "config"):
            raise BadRequest("expected text, got a file", name)
    if "file" in fields:
        raise BadRequest("expected an uploaded file, got text; with curl, write file=@PATH", "file")
    uploaded = files.getlist("file")
    # A multipart file name loses its folders.
    paths = fields.getlist("path") or [file.name or "" for file in uploaded]
    if len(paths) != len(uploaded):
        raise BadRequest(f"expected one for each file, {len(uploaded)}; got {len(paths)}", "path")
    config_file = files.get("config")
    config = config_file.read(MAX_CONFIG_BYTES + 1) if config_file else fields.get("config", "")
    try:
        trust_code = convert(fields.get("trust_code", False), bool, strict=False)
    except ValidationError:
        raise BadRequest("expected true or false", "trust_code") from None
    source, origin = fields.get("source", ""), fields.get("origin", "")
    body = NewVersion(source, read_yaml(config, "config"), origin, trust_code)
    return body, list(zip(paths, uploaded, strict=True))


def _parse_form(request: Request) -> tuple[QueryDict, MultiValueDict[str, uploads.Upload]]:
    length = request.META.get("CONTENT_LENGTH", "")
    if not length.isdecimal():
        # Django would read such a body as empty.
        raise BadRequest("an upload needs a Content-Length header")
    uploads.check_upload_size(int(length))
    try:
        return request._request.POST, request._request.FILES
    except MultiPartParserError as error:
        raise BadRequest(f"the body is not a valid multipart form: {error}") from error
