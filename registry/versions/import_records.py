"""Stores what an import remembers of a model between its runs. Only the importer reads it."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

import msgspec

from batchline.core.errors import BadRequest, TooLarge
from registry.models import ImportRecord, RegisteredModel

_MAX_BYTES = 4 * 2**20
_MAX_RECORDS = 100_000


class ImportRecordData(TypedDict):
    """What an import last brought over of a model, or of one of its versions."""

    name: str
    format: int
    record: dict[str, Any]


def describe_record(row: ImportRecord) -> ImportRecordData:
    return {"name": row.key, "format": row.format, "record": msgspec.json.decode(row.data_json)}


def set_record(model: RegisteredModel, name: str, record: Mapping[str, Any]) -> ImportRecord:
    """Create or replace one of a model's records."""
    if not re.fullmatch(r"[a-z0-9_-]{1,100}", name):
        raise BadRequest("expected up to 100 lower-case letters, digits, '_' or '-'", "name")
    text = msgspec.json.encode(record)
    if len(text) > _MAX_BYTES or model.import_records.exclude(key=name).count() >= _MAX_RECORDS:
        raise TooLarge(f"a model has at most {_MAX_RECORDS} records, of {_MAX_BYTES} bytes each")
    return model.import_records.update_or_create(key=name, defaults={"data_json": text.decode()})[0]
