"""Decides where a version's instances live and how many it may have, and starts them."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from batchline.core.config.runtime_kinds import RUNTIME_KINDS
from batchline.core.config.runtime_options import ThreadOptions
from batchline.core.config.version_config import RAW
from batchline.core.data.items import Block, Items
from batchline.core.system.machine import usable_cores
from batchline.core.versions import Version
from batchline.translators import translator_is_code
from workers.environments.environment import Environment
from workers.environments.installed import changed_since_start
from workers.execution.calls import Calls
from workers.execution.executor import Executor
from workers.execution.instance import Instance
from workers.lifecycle.loading import generator_of, imported_modules, load_version
from workers.processes.instance import ProcessInstance

# These load no code, and release the GIL while they compute or wait.
_SHARING_RUNTIMES = ("onnx", "onnx-table", "xgboost", "lightgbm", "remote")
_REMOTE_CONCURRENCY = 4
_cores = cache(usable_cores)


def start_instance(
    version: Version, folder: Path, device: str, environment: Environment | None, shared: bool
) -> Instance:
    """Load a ready version: in this process if `shared`, and otherwise in a new one.

    Raise BatchlineError if it cannot be loaded.
    """
    config = version.config
    threads = max(_cores() // (config.batching.concurrency or 1), 1)
    if _takes_threads(version):
        threads = config.runtime_options.get("threads") or threads
        if config.batching.concurrency:
            options = config.runtime_options | {"threads": threads}
            config = replace(config, runtime_options=options)
    loading = replace(version, config=config)
    if shared:
        return LocalInstance(load_version(loading, folder, device))
    return ProcessInstance(loading, folder, device, environment, threads)


def may_share_process(version: Version, device: str, first: bool) -> bool:
    """Return whether an instance may live in the worker's process, given the worker's packages.

    Further instances of a version get processes, so that their Python code runs in parallel too.
    So does any after an upgrade without a restart, to run the releases that its proof names.
    """
    runtime = version.config.runtime
    if runtime not in _SHARING_RUNTIMES or translator_is_code(version.config.translator or RAW):
        return False
    return runtime == "remote" or (first and device == "cpu" and not changed_since_start())


def instance_counts(version: Version, device: str) -> tuple[int, int]:
    """Return how many instances a version starts with, and how many a backlog may bring it to."""
    config = version.config
    if version.inspection.rolling:
        return 1, 1
    if asked := config.batching.concurrency:
        return asked, asked
    # Its owner's code may keep state, or hold something that exists once.
    own_code = config.runtime in ("python", "mlflow") or version.inspection.keys_apart
    if own_code or translator_is_code(config.translator or RAW):
        return 1, 1
    if config.runtime == "remote":
        return _REMOTE_CONCURRENCY, _REMOTE_CONCURRENCY
    if device != "cpu":
        return 1, 1
    # These mostly compute on one core. The others use all, unless `threads` says fewer.
    on_one_core = config.runtime in ("sklearn", "onnx-table")
    threads = 1 if on_one_core else config.runtime_options.get("threads")
    return 1, max(_cores() // threads, 1) if threads else 1


def _takes_threads(version: Version) -> bool:
    return issubclass(RUNTIME_KINDS[str(version.config.runtime)].options, ThreadOptions)


class LocalInstance(Instance):
    """A version that is loaded in the worker's own process."""

    def __init__(self, executor: Executor) -> None:
        self.version, self.max_items = executor.version, executor.max_items
        self.batches_a_claim = executor.batches_a_claim
        self.generator = generator_of(executor)
        self._executor = executor

    @property
    def cpu_seconds(self) -> float:
        # A framework's threads cannot be told from other versions', so this can count too much.
        return (
            time.thread_time() if self.version.config.runtime == "remote" else time.process_time()
        )

    def run(self, blocks: Sequence[Block], calls: Calls | None = None) -> Items:
        if self._executor.version is not self.version:
            self._executor = self._executor.edited(self.version)
        self._executor.max_items = self.max_items
        return self._executor.run(blocks, calls or nullcontext)

    def modules(self) -> list[str]:
        return imported_modules()

    def close(self) -> None:
        """Do nothing: its memory is freed with the last reference to it."""
