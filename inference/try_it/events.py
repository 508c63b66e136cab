"""Streams events to the Try it page while an item runs, as one JSON object a line.

`{"text": ..., "reasoning": ...}` is a piece of generated text. Any other event maps the ids of
parts of the page to their new HTML.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
from django.template.loader import render_to_string

from batchline.codecs.native import json_body
from batchline.codecs.tensors import json_tensors
from batchline.core.config.version_config import Example
from batchline.core.data.generation import Piece, generates
from batchline.core.errors import BatchlineError
from inference.serving.auth import LoggedIn
from inference.serving.submit import Answer
from inference.try_it.drawing import Values
from inference.try_it.form import FormItem, TryForm
from inference.try_it.run import MAX_EXAMPLE_BYTES, run
from inference.try_it.snippets import snippets
from registry.api.errors import as_batchline_error

_MAX_JSON_BYTES = 100_000


@dataclass
class TryRun:
    """One run of the form's item. `url` is the address at which the browser reached the server."""

    token: LoggedIn
    url: str
    ref: str
    form: TryForm
    may_save: bool
    streamed: bool

    async def events(self) -> AsyncGenerator[bytes, None]:
        """Run the item, and yield its code snippets, any generated text, and its result."""
        try:
            if turns := await asyncio.to_thread(self._turns, None):
                yield turns
            typed, body, code = await asyncio.to_thread(self._read)
            yield code
            started = time.monotonic()
            async with aclosing(run(self.token, self.ref, body, self.streamed)) as steps:
                async for step in steps:
                    if isinstance(step, Piece):
                        yield _line({"text": step.text, "reasoning": step.reasoning})
                    else:
                        seconds = time.monotonic() - started
                        yield await asyncio.to_thread(self._result, typed, step, seconds)
        except Exception as error:
            yield failure(as_batchline_error(error))

    def _read(self) -> tuple[FormItem, bytes, bytes]:
        typed = self.form.read()
        shown = snippets(self.url, self.ref, self.form.signature, typed)
        return typed, msgspec.json.encode(typed.body), _part("snippets", snippets=shown)

    def _turns(self, outputs: Values | None) -> bytes:
        if not (turns := self.form.turns(outputs)):
            return b""
        return _part("turns", shown=turns["shown"], kept=json.dumps(turns["kept"]))

    def _result(self, typed: FormItem, answer: Answer, seconds: float) -> bytes:
        facts = {"answer": answer, "milliseconds": seconds * 1000}
        if first := answer.results.first_error():
            return _part("result", error=first[1], **facts)
        entries = json_body.item_results_of([""] * answer.results.count, answer.results)
        each = [entry["outputs"] for entry in entries]
        text = json_tensors.encode(each if typed.others else each[0])
        outputs = msgspec.json.decode(text) if typed.others else [msgspec.json.decode(text)]
        example = msgspec.json.encode(Example(typed.inputs, outputs[0], typed.parameters))
        return self._turns(outputs[0]) + _part(
            "result",
            figures=self.form.figures(answer.version.signature, typed, outputs),
            outputs=text.decode() if len(text) <= _MAX_JSON_BYTES else "",
            may_save=self.may_save and not typed.others,
            example=example.decode() if len(example) <= MAX_EXAMPLE_BYTES else "",
            # Sampled text differs from run to run, and would then fail the promotion gate.
            repeatable=not generates(answer.version.signature),
            **facts,
        )


def failure(error: BatchlineError) -> bytes:
    return _part("result", error=error)


def _part(name: str, **context: Any) -> bytes:
    return _line({name: render_to_string(f"admin/inference/try/{name}.html", context)})


def _line(event: dict[str, str]) -> bytes:
    return f"{json.dumps(event)}\n".encode()
