"""Reads OpenAI's transcription form into an item, and writes its reply in each format.

A field that would change the answer is either honoured or refused, never ignored.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from batchline.codecs.tensors import json_tensors
from batchline.core.config.options import explain
from batchline.core.data.checks import check_rows
from batchline.core.data.items import Items
from batchline.core.data.tensors import Tensors
from batchline.core.data.transcription import AUDIO, transcribes
from batchline.core.errors import BadRequest
from batchline.core.versions import Version

JSON, TEXT = "application/json", "text/plain; charset=utf-8"
_GRANULARITIES = "timestamp_granularities"

ResponseFormat = Literal["json", "text", "srt", "vtt", "verbose_json"]


class Transcribe(msgspec.Struct, frozen=True):
    """A request to transcribe one recording, sent as a multipart form."""

    file: bytes
    model: str
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = None
    response_format: ResponseFormat = "json"
    stream: bool = False
    timestamp_granularities: list[Literal["segment"]] = []
    # The model chooses where each window ends.
    chunking_strategy: Literal["auto"] = "auto"

    def items(self, version: Version) -> Items:
        """Check the request against the version, and return its one item."""
        if not transcribes(version.signature):
            raise BadRequest(f"{version} does not transcribe speech", "model")
        form = self.response_format
        given = {
            "language": self.language,
            "prompt": self.prompt,
            "temperature": self.temperature,
            "subtitles": form if form in ("srt", "vtt") else None,
            "details": True if form == "verbose_json" else None,
        }
        parameters = {name: value for name, value in given.items() if value is not None}
        items = check_rows(version.signature, [{AUDIO.name: self.file}], [parameters])
        if first := items.first_error():
            raise first[1]
        return items

    def reply(self, outputs: Tensors) -> tuple[bytes, str]:
        """Return the reply's body and its content type."""
        text, duration = outputs["text"].item(), outputs["duration"].item()
        if self.response_format == "text":
            return f"{text}\n".encode(), TEXT
        if self.response_format in ("srt", "vtt"):
            return outputs["subtitles"].item().encode(), TEXT
        body = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(duration)}}
        if self.response_format == "verbose_json":
            details = msgspec.json.decode(outputs["details"].item())
            body |= {"task": "transcribe", "duration": duration, **details}
        return json_tensors.encode(body), JSON


def read_form(
    fields: Mapping[str, Sequence[str]], files: Mapping[str, Sequence[bytes]]
) -> Transcribe:
    """Read a form's texts and files, each listed by its field's name. An empty text is absent."""
    if list(files) != ["file"] or len(files["file"]) != 1 or "file" in fields:
        raise BadRequest("expected one upload, in the field file: curl -F file=@talk.mp3", "file")
    given: dict[str, Any] = {"file": files["file"][0]}
    for field, texts in fields.items():
        name, values = field.removesuffix("[]"), [text for text in texts if text]
        if not values:
            continue
        if name not in Transcribe.__struct_fields__:
            raise BadRequest("this field is not supported", name[:256])
        if name == _GRANULARITIES:
            if "word" in values:
                raise BadRequest("segments have times here, and words do not", name)
            given[name] = given.get(name, []) + values
        elif values[1:] or name in given:
            raise BadRequest("the form has this field more than once", name)
        else:
            given[name] = values[0]
    try:
        asked = msgspec.convert(given, Transcribe, strict=False)
    except msgspec.ValidationError as error:
        problem, path = explain(error)
        raise BadRequest(problem, path.lstrip(".") or None) from None
    if asked.timestamp_granularities and asked.response_format != "verbose_json":
        raise BadRequest("it needs the response_format verbose_json", _GRANULARITIES)
    if asked.stream and asked.response_format not in ("json", "text"):
        raise BadRequest("only the response_format json or text can be streamed", "stream")
    return asked
