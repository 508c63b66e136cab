"""Turns prompts into items and results into pieces, for every format of generated text."""

from collections.abc import Mapping, Sequence

from batchline.codecs.tensors import json_tensors
from batchline.core.data.checks import check_rows
from batchline.core.data.generation import CallPart, Piece, generates, takes
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.versions import Version

EVENT_STREAM = "text/event-stream"


def check_generates(version: Version) -> None:
    if not generates(version.signature):
        raise BadRequest(f"{version} does not generate text")


def prompt_items(
    version: Version,
    rows: Sequence[Mapping[str, object]],
    parameters: Sequence[Parameters],
    limits: Limits,
) -> Items:
    """Check prompts against the signature and return them as items. Raise the first error."""
    check_generates(version)
    limits.check_items(len(rows))
    if "prompt" not in rows[0] and not takes(version.signature, "messages"):
        raise BadRequest(f"{version} has no chat template; send it a prompt", "messages")
    if "conversation" in rows[0] and not takes(version.signature, "conversation"):
        raise BadRequest(f"{version} takes no tool calls, images or names", "messages")
    items = check_rows(version.signature, rows, parameters)
    if first := items.first_error():
        raise first[1]
    return items


def finished_rows(results: Items) -> list[Tensors]:
    """Return each item's outputs. If any item failed, raise the first error."""
    if first := results.first_error():
        raise first[1]
    return [row for row in results.rows() if isinstance(row, dict)]


def pieces_of(outputs: Tensors) -> list[Piece]:
    """Split a whole result into pieces: one for each token that it lists, or else one in all.

    The last piece carries all the text.
    """
    pieces = [Piece("")]
    if "tokens" in outputs:
        columns = [outputs[name].tolist() for name in ("token_ids", "tokens", "logprobs")]
        pieces = [Piece("", None, *token) for token in zip(*columns, strict=True)]
    for at, tokens in enumerate(outputs.get("top_tokens", ())):
        pieces[at].top = list(zip(tokens, outputs["top_logprobs"][at].tolist(), strict=True))
    pieces[-1].text = outputs["text"].item()
    pieces[-1].finish_reason = outputs["finish_reason"].item()
    pieces[-1].reasoning = outputs["reasoning"].item() if "reasoning" in outputs else ""
    pieces[-1].calls = [
        CallPart(at, *call) for at, call in enumerate(outputs.get("tool_calls", ()))
    ]
    return pieces


def renamed(error: BatchlineError, names: Mapping[str, str]) -> BatchlineError:
    """Return the error with its path as the caller's format spells it."""
    path = error.path or ""
    return type(error)(error.message, names[path]) if path in names else error


def event(data: object, **fields: str) -> bytes:
    """Encode one server-sent event. JSON has no raw line breaks, so the data is one line."""
    head = "".join(f"{name}: {value}\n" for name, value in fields.items())
    return b"%bdata: %b\n\n" % (head.encode(), json_tensors.encode(data))
