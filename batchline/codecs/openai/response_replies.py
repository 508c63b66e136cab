"""Writes generated text as a response of OpenAI's Responses API, whole or as events."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from batchline.codecs.generation import pieces_of
from batchline.codecs.openai.response_requests import Respond
from batchline.codecs.tensors.json_tensors import repeated
from batchline.core.data.generation import CallPart, Piece
from batchline.core.data.tensors import Tensors
from batchline.core.versions import Version

Event = dict[str, Any]

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# What each kind of item calls its text, in the types of its parts and of its events.
_TEXT_NAMES = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


@dataclass
class _OutputItem:
    """One item of a response's output: a message, reasoning, or a call with its arguments."""

    kind: str
    index: int
    id: str
    call: CallPart | None = None
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def place(self) -> dict[str, Any]:
        """Return the fields by which an event names this item's text."""
        part = {} if self.call else {"content_index": 0}
        return {"item_id": self.id, "output_index": self.index, **part}

    @property
    def logprobs(self) -> dict[str, Any]:
        return {"logprobs": []} if self.kind == "message" else {}

    def part(self) -> dict[str, Any]:
        more: dict[str, Any] = {"annotations": []} if self.kind == "message" else {}
        return {"type": _TEXT_NAMES[self.kind], "text": self.text, **more, **self.logprobs}

    def fields(self) -> dict[str, Any]:
        head = {"type": self.kind, "id": self.id, "status": self.status}
        if self.call:
            return head | {"call_id": self.call.id, "name": self.call.name, "arguments": self.text}
        own: dict[str, Any] = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | own | {"content": [self.part()] if self.texts else []}


class ResponseWriter:
    """Builds one response from an item's pieces, and gives the events that describe each step."""

    def __init__(self, asked: Respond, version: Version, id: str, created: int) -> None:
        self._id = id
        self._head = {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": created,
            "model": str(version),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            **{name: repeated(value) for name, value in _echoed(asked).items()},
        }
        self._items: list[_OutputItem] = []
        self._calls: dict[int, _OutputItem] = {}
        # White space that begins no message unless text follows it.
        self._blank = ""
        self._sent = 0

    def whole(self, row: Tensors) -> dict[str, Any]:
        for piece in pieces_of(row):
            list(self.add(piece))
        response: dict[str, Any] = list(self.finish(row))[-1]["response"]
        return response

    def add(self, piece: Piece) -> Iterator[Event]:
        """Yield the events of one piece."""
        yield from self._begin()
        if piece.reasoning:
            yield from self._write("reasoning", piece.reasoning)
        if piece.text.strip() or (piece.text and self._writing("message")):
            yield from self._write("message", self._blank + piece.text)
            self._blank = ""
        else:
            self._blank += piece.text
        for part in piece.calls:
            if part.index not in self._calls:
                yield from self._open("function_call", part)
                self._calls[part.index] = self._items[-1]
            if part.arguments:
                yield self._delta(self._calls[part.index], part.arguments)

    def finish(self, row: Tensors) -> Iterator[Event]:
        """Yield the last events, given the item's outputs. The last holds the whole response."""
        yield from self._begin()
        cut = row["finish_reason"].item() == "length"
        if not (cut and self._items) and all(item.kind == "reasoning" for item in self._items):
            yield from self._write("message", self._blank)
        status = "incomplete" if cut else "completed"
        for item in self._items:
            yield from self._close(item, status)
        details = {"reason": "max_output_tokens"} if cut else None
        yield self._state(status, status, incomplete_details=details, usage=_usage(row))

    def fail(self, code: str, message: str) -> Iterator[Event]:
        """Yield the events that end a response which has failed."""
        yield from self._begin()
        for item in self._items:
            item.status = "incomplete" if item.status == "in_progress" else item.status
        yield self._state("failed", "failed", error={"code": code, "message": message})

    def _begin(self) -> Iterator[Event]:
        if not self._sent:
            yield self._state("created", "in_progress")
            yield self._state("in_progress", "in_progress")

    def _writing(self, kind: str) -> bool:
        return bool(self._items) and self._items[-1].kind == kind

    def _write(self, kind: str, text: str) -> Iterator[Event]:
        if not self._writing(kind):
            yield from self._open(kind)
        yield self._delta(self._items[-1], text)

    def _open(self, kind: str, call: CallPart | None = None) -> Iterator[Event]:
        # A server may send the parts of several calls in turns.
        for last in self._items[-1:]:
            if not last.call or _is_json(last.text):
                yield from self._close(last, "completed")
        index = len(self._items)
        item = _OutputItem(kind, index, f"{_ID_PREFIXES[kind]}_{self._id}{index}", call)
        self._items.append(item)
        yield self._event("output_item.added", output_index=index, item=item.fields())
        if not call:
            yield self._event("content_part.added", **item.place, part=item.part())

    def _delta(self, item: _OutputItem, text: str) -> Event:
        item.texts.append(text)
        name = f"{_TEXT_NAMES[item.kind]}.delta"
        return self._event(name, **item.place, delta=text, **item.logprobs)

    def _close(self, item: _OutputItem, status: str) -> Iterator[Event]:
        if item.status != "in_progress":
            return
        item.status, name = status, f"{_TEXT_NAMES[item.kind]}.done"
        if item.call:
            yield self._event(name, **item.place, name=item.call.name, arguments=item.text)
        else:
            yield self._event(name, **item.place, text=item.text, **item.logprobs)
            yield self._event("content_part.done", **item.place, part=item.part())
        yield self._event("output_item.done", output_index=item.index, item=item.fields())

    def _state(self, name: str, status: str, **fields: Any) -> Event:
        output = [item.fields() for item in self._items]
        return self._event(
            name, response=self._head | {"status": status, "output": output} | fields
        )

    def _event(self, kind: str, /, **fields: Any) -> Event:
        self._sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}


def _echoed(asked: Respond) -> dict[str, Any]:
    """Return the request's options, which a response repeats."""
    return {
        "instructions": asked.instructions,
        "max_output_tokens": asked.max_output_tokens,
        "metadata": asked.metadata or {},
        "parallel_tool_calls": asked.parallel_tool_calls is not False,
        "reasoning": {"effort": asked.reasoning and asked.reasoning.effort, "summary": None},
        "temperature": asked.temperature,
        "text": {"format": (asked.text and asked.text.format) or {"type": "text"}},
        "tool_choice": asked.tool_choice or "auto",
        "tools": asked.tools or [],
        "top_p": asked.top_p,
        "truncation": "disabled",
    }


def _usage(row: Tensors) -> dict[str, Any]:
    prompt, made = int(row["prompt_tokens"]), int(row["generated_tokens"])
    return {
        "input_tokens": prompt,
        "input_tokens_details": {
            "cached_tokens": int(row.get("cached_tokens", 0)),
            "cache_write_tokens": 0,
        },
        "output_tokens": made,
        "output_tokens_details": {"reasoning_tokens": int(row.get("reasoning_tokens", 0))},
        "total_tokens": prompt + made,
    }


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
