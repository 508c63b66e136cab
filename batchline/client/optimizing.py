"""Asks for the optimization of a version, and waits for its outcome."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from batchline.client.example.items import as_inputs, draw_rows
from batchline.client.interfaces import Data, Registry
from batchline.client.registering import WORKER_WAIT_SECONDS, PendingVersionPoller
from batchline.client.versions import number_of
from batchline.codecs.files.folders import as_one_file
from batchline.core.config.options import parse_options
from batchline.core.data.signature import Signature
from batchline.core.errors import BadRequest, BatchlineError, Conflict
from batchline.core.formatting import plain_text

logger = logging.getLogger(__name__)


def optimize(
    registry: Registry,
    ref: str,
    *,
    data: Any = None,
    allow_loss: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    progress: Callable[[str], object] = logger.info,
) -> Data:
    """Look for a faster form of a version, and return the optimization with its `report`.

    Its `version` is the number of the new version, which is ready, or None if nothing was faster.
    No alias moves. `data` is real rows to check on: a file, a folder, a DataFrame, an array or a
    list. Raise BatchlineError if the optimization fails. An interrupt cancels it.
    """
    name, number = number_of(registry, ref)
    given = {"sheet": sheet, "encoding": encoding, "decimal": decimal, "date_order": date_order}
    options = {key: value for key, value in given.items() if value}
    with as_file(registry, name, number, data) as file:
        started = registry.start_optimization(name, number, file, allow_loss, options)
    try:
        ended = _wait(registry, started, progress)
    except (KeyboardInterrupt, TimeoutError) as error:
        with suppress(BatchlineError):
            registry.cancel_optimization(name, started["id"])
        if isinstance(error, TimeoutError):
            raise BatchlineError(f"{name}@{number} was not optimized: {error}") from None
        raise
    if ended["status"] != "done":
        reason = ended["error"] or "it was cancelled"
        raise BatchlineError(f"{name}@{number} was not optimized: {reason}")
    if ended["version"]:
        poller = PendingVersionPoller(registry, name, ended["version"], None, progress)
        while pause := poller.poll():
            time.sleep(pause)
    return ended


def _wait(registry: Registry, found: Data, progress: Callable[[str], object]) -> Data:
    """Poll until the optimization ends. Raise TimeoutError if its pool has long had no worker."""
    started = worker_seen = time.monotonic()
    said = ""
    while found["status"] in ("pending", "running"):
        now = time.monotonic()
        if not found["warning"]:
            worker_seen = now
        elif now - worker_seen > WORKER_WAIT_SECONDS:
            raise TimeoutError(found["warning"])
        queued = "waiting for a worker, which runs one optimization at a time" * (now > started + 5)
        if (news := found["warning"] or found["progress"] or queued) != said:
            progress(plain_text(said := news))
        time.sleep(min(0.1 + (now - started) / 50, 1))
        found = registry.optimization(found["model"], found["id"])
    return found


@contextmanager
def as_file(registry: Registry, name: str, number: int, data: Any) -> Iterator[Path | None]:
    """Provide a path as one file, or rows that are drawn from data in memory as JSON Lines."""
    if data is None:
        yield None
    elif isinstance(data, str | os.PathLike):
        if not Path(data).exists():
            raise BadRequest(f"no file {str(data)[:200]!r}; give texts as a list", "data")
        with as_one_file(Path(data)) as file:
            yield file
    else:
        if (signature := registry.version(name, number)["signature"]) is None:
            raise Conflict(f"{name}@{number} is not ready; only a ready version can run data")
        try:
            rows = as_inputs(draw_rows(data)[0], parse_options(signature, Signature).inputs)
        except BadRequest as error:
            raise BadRequest(error.message.replace("the example", "the data"), "data") from None
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "data.jsonl")
            file.write_bytes(msgspec.json.Encoder().encode_lines({"inputs": row} for row in rows))
            yield file
