"""Syncs the append-only files of the home's own Redis, which is set never to sync them itself."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import redis

from batchline.core.system.disk import DiskFull, sync_path
from batchline.store.connection import DISK_FAILS, REDIS_ERRORS, unavailable
from batchline.store.shared_calls import SharedCalls


class Gap(DiskFull):
    """A write has failed and left a gap in a file. Only a rewrite makes the files safe again.

    Redis cuts a short write off its file. If a rewrite opened that file, Redis goes on writing
    past the cut, which leaves zeros between, and it cuts the next short write at the wrong place.
    """


def listed_files(folder: Path) -> list[Path]:
    """Return the files that a Redis started in `folder` would load, in order."""
    manifest = folder / "appendonlydir/appendonly.aof.manifest"
    lines = [line.split() for line in manifest.read_text().splitlines()]
    rows = [dict(zip(words[::2], words[1::2], strict=False)) for words in lines]
    return [manifest.with_name(row["file"]) for row in rows if row.get("type") in ("b", "i")]


def sync_files(client: redis.Redis, folder: Path) -> None:
    """Put every write that Redis has acknowledged on the disk, or raise."""
    before, sizes = listed_files(folder), []
    # A rewrite deletes files, but only after it has synced the one that replaces them.
    with suppress(FileNotFoundError):
        sizes = [path.stat().st_size for path in before]
    info: Any = client.info("persistence")
    files = listed_files(folder)
    for path in files:
        if path.name.endswith(".incr.aof"):
            with suppress(FileNotFoundError):
                sync_path(path)
    # Redis acknowledges the write that meets a full disk, and refuses only those after it.
    if info["aof_last_write_status"] != "ok":
        raise DiskFull(DISK_FAILS)
    # Redis does not count the empty base file with which it began a new home.
    size = sum(sizes if info["aof_base_size"] else sizes[1:])
    if info["aof_rewrites"] and files == before and size > info["aof_current_size"]:
        raise Gap("the disk of Redis was full, and Redis has yet to rewrite its files")


class GroupCommit:
    """Runs one sync at a time in a thread. All callers that arrive during one share the next."""

    def __init__(self, sync: Callable[[], None]) -> None:
        self._sync = sync
        self._thread = ThreadPoolExecutor(1, "sync")
        self._calls = SharedCalls(self._run)

    async def wait(self) -> None:
        """Return after a sync that began after this call."""
        try:
            await self._calls.ask(None)
        except REDIS_ERRORS as error:
            raise unavailable(error) from error

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    async def _run(self, callers: list[None]) -> list[None]:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._sync)
        return callers
