"""Reads and writes the JSON that DJL Serving uses for tensors."""

import codecs
import re

import msgspec
from msgspec import Raw

from batchline.codecs import loose_json, strict_json
from batchline.codecs.native.json_body import read_parameters
from batchline.codecs.oip.common import declared_parameters, refuse_misplaced_parameters
from batchline.codecs.tensors import json_items, json_sizes, json_tensors
from batchline.codecs.tensors.binding import check_first_axis
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors
from batchline.core.versions import Version

_ANY = msgspec.json.Decoder(Raw)
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_OPENING = re.compile(rb"[\s\[]*")
_NAMED_ROWS = re.compile(rb'\[\s*\{(?!\s*"b64")')


def looks_like_json(body: bytes) -> bool:
    return body[:1024].removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"[", b"{")


def read_request(body: bytes, version: Version, limits: Limits) -> tuple[Items, bool]:
    """Return the items, and whether a first axis counted them, as `bind_by_rank` does.

    The value is bare, or under `inputs` or `instances`.
    """
    signature = version.signature
    json_sizes.check_strings(body, limits)
    text = bytes(loose_json.decode(body, _ANY))
    parameters = {}
    if text.startswith(b"{"):
        fields = strict_json.decode(text, _OBJECT)
        key = next((key for key in ("inputs", "instances") if key in fields), None)
        if key and not (len(signature.inputs) > 1 and key in [s.name for s in signature.inputs]):
            text = bytes(fields[key])
            refuse_misplaced_parameters(signature, fields.keys() - {key, "parameters"})
            if "parameters" in fields:
                given = read_parameters(fields["parameters"], limits)
                parameters = declared_parameters(signature, given)
    items, stacked = _bind(text, version, limits, parameters)
    check_first_axis(version, items.count)
    return items, stacked


def _bind(
    text: bytes, version: Version, limits: Limits, parameters: Parameters
) -> tuple[Items, bool]:
    signature, whole = version.signature, version.whole_tensors
    if _NAMED_ROWS.match(text):
        return json_items.from_instances(version, text, limits, parameters), not whole
    texts = json_items.by_name(text, signature)
    ranks = [(_rank(texts[s.name]), len(s.shape)) for s in signature.inputs if s.name in texts]
    if ranks and not whole and all(got == rank + 1 for got, rank in ranks):
        return json_items.from_columns(version, texts, limits, parameters), True
    return json_items.from_rows(version, [texts], limits, parameters), False


def write_response(tensors: Tensors, version: Version) -> bytes:
    entries = [{"key": name, "value": json_tensors.writable(a)} for name, a in tensors.items()]
    bare = json_items.main_output(version.signature, tensors)
    return json_tensors.encode({"predictions": entries[0]["value"] if bare else entries})


def _rank(text: bytes) -> int:
    opening = _OPENING.match(text)
    return opening[0].count(b"[") if opening else 0
