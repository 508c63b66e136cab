"""Parses a native request's body: JSON, binary, tensor files, uploads, or a raw image or text."""

import codecs
from dataclasses import dataclass

import msgspec
from django.core.exceptions import SuspiciousOperation
from django.http import HttpRequest
from django.http.multipartparser import MultiPartParserError

from batchline.codecs.native import binary_body, binary_form, json_body
from batchline.codecs.tensors import binding, formats
from batchline.codecs.tensors.elements import TensorList
from batchline.codecs.tensors.json_items import main_input
from batchline.core.config.options import explain
from batchline.core.config.version_config import Milliseconds
from batchline.core.data.checks import check_rows
from batchline.core.data.items import Items
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import TEXTS
from batchline.core.errors import BadRequest
from batchline.core.versions import Version
from inference.http.routes import JSON, LIMITS


@dataclass
class OtherBody:
    """A body of tensors, or of files that are each one item.

    Its options come from the query string or the form's fields.
    """

    tensors: TensorList | None
    files: list[bytes]
    outputs: list[str]
    parameters: Parameters
    timeout_ms: int | None
    callback_url: str | None = None
    # Whether the tensors had an axis that counts items, once they have been checked.
    stacked: bool = True

    def check(self, version: Version) -> Items:
        """Check the tensors or files against the version's signature, and return the items."""
        if self.tensors is not None:
            items, self.stacked = binding.bind_by_rank(
                version, self.tensors, LIMITS, self.parameters
            )
            return items
        spec = main_input(version.signature)
        if spec is None or spec.datatype not in TEXTS or spec.shape:
            raise BadRequest(f"{version} does not take one file or one text; {json_body.EXPECTED}")
        LIMITS.check_items(len(self.files))
        rows = [{spec.name: file} for file in self.files]
        return check_rows(version.signature, rows, [self.parameters] * len(rows))


Body = json_body.NativeRequest | binary_body.BinaryRequest | OtherBody


def read_body(request: HttpRequest) -> Body:
    """Parse the body in whichever format it has. Its items are not checked yet.

    Unless the content type names JSON, the binary format or a multipart form, the bytes decide the
    format, since `curl -d` labels anything as a form.
    """
    body, label = request.body, request.content_type or ""
    if label == JSON:
        return json_body.read_request(body, LIMITS)
    if label == binary_form.MEDIA_TYPE:
        return binary_body.read_request(body, LIMITS)
    options = request.GET.dict()
    tensors, files = None, [body]
    if label == "multipart/form-data":
        try:
            options |= request.POST.dict()
            files = [file.read() for _, uploads in request.FILES.lists() for file in uploads]
        except (MultiPartParserError, SuspiciousOperation) as error:
            raise BadRequest(f"the form cannot be read: {str(error)[:200]}") from None
    elif formats.request_format(body, label):
        tensors = formats.read(body, label, LIMITS)
    elif body[:1024].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return json_body.read_request(body, LIMITS)

    parameters = msgspec.Raw(str(options.pop("parameters", "{}")).encode())
    outputs = [name for name in str(options.pop("outputs", "")).split(",") if name]
    try:
        timeout_ms = msgspec.convert(
            options.pop("timeout_ms", None), Milliseconds | None, strict=False
        )
    except msgspec.ValidationError as error:
        raise BadRequest(explain(error)[0], "timeout_ms") from None
    callback_url = str(options.pop("callback_url")) if "callback_url" in options else None
    for name in options:
        message = "unknown option; expected outputs, parameters, timeout_ms or callback_url"
        raise BadRequest(message, name[:256])
    return OtherBody(
        tensors,
        files,
        outputs,
        json_body.read_parameters(parameters, LIMITS),
        timeout_ms,
        callback_url,
    )
