"""Loads a version on this machine as a worker would, so that `batchline tune` can time it."""

import socket
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any

from msgspec.structs import replace

from batchline.core.config.runtime_kinds import RUNTIME_KINDS
from batchline.core.config.runtime_options import ThreadOptions
from batchline.core.data.dummy_inputs import LONG, SHORT, dummy_item
from batchline.core.data.items import Block, join_alike
from batchline.core.errors import BadRequest
from batchline.core.names import Ref
from batchline.core.system.machine import usable_cores
from registry.artifacts import version_files
from registry.versions import edits
from registry.versions.resolve import find_version, resolve
from workers.environments.environment import Environment
from workers.environments.provision import Provider
from workers.execution.devices import resolve_devices
from workers.execution.instance import Instance
from workers.execution.model_errors import BrokenProcess
from workers.lifecycle.examples import example_item
from workers.lifecycle.instances import start_instance


class LocalSubject:
    """A version that `batchline tune` measures in its own process, or in the version's environment.

    `threads` is what the version runs with now, or None if its runtime has no such option.
    """

    def __init__(self, ref: Ref, device: str, most_items: int) -> None:
        version = resolve(ref)
        config = version.config
        if version.inspection.rolling or config.runtime in ("pipeline", "remote"):
            raise BadRequest(
                f"{version} runs no batches of its own here: a pipeline's steps are tuned one by "
                "one, a remote model on its own server, and text generation by its runtime_options"
            )
        self._row = find_version(Ref(version.model, version.number))
        batching = replace(config.batching, max_items=most_items)
        self._version = replace(version, config=replace(config, batching=batching))
        self._device = resolve_devices(device)[0]
        self.name, self.most_items = str(version), self._version.max_items
        self.where = ""
        self._instance: Instance | None = None
        self.inputs = ""
        self.threads: int | None = None
        if issubclass(RUNTIME_KINDS[str(config.runtime)].options, ThreadOptions):
            self.threads = config.runtime_options.get("threads") or usable_cores()

    def thread_counts(self) -> list[int | None]:
        """Return the thread counts to try: the present one, and on a CPU 1, 2, 4... up to all."""
        if self.threads is None or self._device != "cpu":
            return [self.threads]
        cores = usable_cores()
        return [*sorted({self.threads, cores, *(2**n for n in range(cores.bit_length()))})]

    def load(self, threads: int | None) -> Callable[[int], Callable[[], object]]:
        """Load the version. Return what makes, for a size, a function that runs such a batch."""
        config = self._version.config
        options = config.runtime_options | ({"threads": threads} if threads else {})
        version = replace(self._version, config=replace(config, runtime_options=options))
        assert self._row.artifact
        folder = version_files.local_folder(self._row.artifact)
        if self._instance:
            self._instance.close()

        def start(environment: Environment | None) -> Instance:
            self.where = (
                f"in {'its environment' if environment else 'this process'} on "
                f"{socket.gethostname()} ({self._device}, {usable_cores()} cores), "
                "without the queue, HTTP or the network"
            )
            return start_instance(version, folder, self._device, environment, environment is None)

        provider = Provider(version, folder, self._device, say=partial(print, file=sys.stderr))
        self._instance = instance = provider.restore(start).result
        # Batches take the examples in turn, so that small ones meet every example too.
        items = cycle(self._items(instance))

        def prepare(size: int) -> Callable[[], object]:
            batch = (replace(item, indexes=[n]) for n, item in enumerate(islice(items, size)))
            return partial(_run, instance, join_alike(batch))

        return prepare

    def apply(self, changes: dict[str, Any]) -> str:
        """Save the changes and name their version, which is new if they set `runtime_options`."""
        if options := changes.get("runtime_options"):
            changes = changes | {"runtime_options": self._row.config.runtime_options | options}
        trusted = self._row.trusted
        return str(edits.edit_version(self._row, changes, trust_code=trusted, edited_by="cli:tune"))

    def _items(self, instance: Instance) -> list[Block]:
        signature, examples = self._version.signature, self._version.config.examples
        if examples:
            self.inputs = f"its examples ({len(examples)})"
            return [example_item(signature, e, f"examples[{n}]") for n, e in enumerate(examples)]
        dummy = partial(dummy_item, signature)
        for item in (dummy(length=LONG), dummy(length=SHORT), dummy(binary=True)):
            if item and not instance.run([item]).errors:
                shapes = ", ".join(f"{n} {list(a.shape[1:])}" for n, a in item.tensors.items())
                self.inputs = f"a dummy input ({shapes}), since it has no examples"
                return [item]
        raise BadRequest(f"{self.name} has no examples and refuses dummy inputs; add examples")


def _run(instance: Instance, batch: list[Block]) -> None:
    failed = f"a batch of {sum(map(len, batch))} failed"
    try:
        first = instance.run(batch).first_error()
    except (SystemExit, BrokenProcess) as error:
        raise BadRequest(f"{failed}: the model broke its process: {error!r}") from error
    if first:
        raise BadRequest(f"{failed}: {first[1]}")
