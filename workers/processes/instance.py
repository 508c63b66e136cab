"""Presents a version in a model's process to the worker, as an instance and as a generator."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from batchline.core.data.items import Block, Items
from batchline.core.errors import InvalidConfig, ItemError, ModelError
from batchline.core.versions import Version
from workers.environments.environment import Environment
from workers.execution.calls import Calls
from workers.execution.instance import Instance
from workers.generation.generator import Generation, Generator, Step
from workers.processes import messages
from workers.processes.process import ModelProcess, ProcessEnded


class ProcessInstance(Instance):
    """A version that is loaded in a process of its own.

    Creating one waits for the load, and raises BatchlineError if that fails.
    """

    def __init__(
        self,
        version: Version,
        folder: Path,
        device: str,
        environment: Environment | None,
        threads: int,
    ) -> None:
        self.version = self._sent = version
        self.max_items = version.max_items
        self._process = process = ModelProcess(version, environment, threads)
        self.pid = process.pid
        self._cpu_seconds = 0.0
        request = messages.Load(msgspec.json.encode(version), str(folder.absolute()), device)
        try:
            loaded = process.ask(request, version.config.batching.load_timeout_ms / 1000)
        except ProcessEnded as ended:
            raise InvalidConfig(process.failed_load(ended, version)) from None
        except BaseException:
            process.close()
            raise
        self.server_pid = process.find_server()
        self.batches_a_claim = loaded.batches_a_claim
        if loaded.limits:
            self.generator = _ProcessGenerator(self, loaded.limits)

    @property
    def alive(self) -> bool:
        return self._process.alive

    @property
    def cpu_seconds(self) -> float:
        return self._cpu_seconds

    def run(self, blocks: Sequence[Block], calls: Calls | None = None) -> Items:
        version = self.version
        edited = b"" if version is self._sent else msgspec.json.encode(version)
        self._sent = version
        ran = self.ask(messages.Run(messages.pack_blocks(blocks), self.max_items, edited))
        assert isinstance(ran, messages.Ran)
        if calls:
            calls.timings += ran.calls
        errors = {index: failure.error() for index, failure in ran.errors.items()}
        return Items(sum(map(len, blocks)), messages.unpack_blocks(ran.blocks), errors)

    def time(self, blocks: Sequence[Block]) -> float:
        """Run items, and return the seconds that this took inside the process."""
        ran = self.ask(messages.Run(messages.pack_blocks(blocks), self.max_items, b""))
        assert isinstance(ran, messages.Ran)
        return ran.seconds

    def modules(self) -> list[str]:
        return list(self._process.ask(messages.ListModules(), self._timeout).names)

    def close(self) -> None:
        self._process.close()

    def ask(self, request: messages.Request) -> messages.Ran | messages.Advanced:
        """Send a request that calls the model, and return the reply."""
        reply: messages.Ran | messages.Advanced = self._process.ask(request, self._timeout)
        self._cpu_seconds += reply.cpu_seconds
        return reply

    def tell(self, request: messages.Close) -> None:
        """Send a request that has no reply. If the process has ended, the next one finds out."""
        with suppress(ProcessEnded):
            self._process.send(request)

    @property
    def _timeout(self) -> float:
        return self.version.config.batching.run_timeout_ms / 1000


class _ProcessGenerator(Generator):
    """Passes each call to the generator in a model's process, and copies what it changed."""

    def __init__(self, instance: ProcessInstance, limits: tuple[int, int, int]) -> None:
        self.max_cache_tokens, self.cache_bytes, self.prefill_tokens = limits
        self._instance = instance
        self._numbers = itertools.count()

    def open(self, generation: Generation) -> None:
        generation.state = number = next(self._numbers)
        sampling = msgspec.json.encode(generation.sampling)
        request = messages.Open(
            number,
            generation.prompt,
            sampling,
            generation.pieces,
            generation.owner,
            generation.alone,
            generation.recording,
        )
        self._follow(request, [generation])

    def advance(self, steps: Sequence[Step]) -> None:
        request = messages.Advance([(generation.state, count) for generation, count in steps])
        self._follow(request, [generation for generation, _ in steps])

    def close(self, generation: Generation) -> None:
        self._instance.tell(messages.Close(generation.state))

    def _follow(self, request: messages.Request, generations: Sequence[Generation]) -> None:
        reply = self._instance.ask(request)
        assert isinstance(reply, messages.Advanced)
        for generation, progress in zip(generations, reply.generations, strict=True):
            generation.pieces += progress.pieces
            generation.prompt_tokens = progress.prompt_tokens
            generation.generated_tokens = progress.generated_tokens
            generation.cached_tokens = progress.cached_tokens
            generation.reasoning_tokens = progress.reasoning_tokens
            generation.cache_tokens, generation.unread = progress.cache_tokens, progress.unread
            if error := progress.error and progress.error.error():
                generation.error = error if isinstance(error, ItemError) else ModelError(str(error))
