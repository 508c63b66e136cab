"""Runs in a model's process: answers the worker's requests, one at a time, from one thread."""

import faulthandler
import fcntl
import logging
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from batchline.core.errors import BatchlineError
from batchline.core.samples.sample import TrainingSample
from batchline.core.system.startup import importing
from batchline.core.versions import Version
from workers.execution.calls import Calls
from workers.execution.model_errors import as_result
from workers.generation.generator import Generation, Sampling
from workers.lifecycle.loading import (
    explained,
    generator_of,
    imported_modules,
    load_version,
    make_runtime,
)
from workers.processes import messages
from workers.processes.channel import Channel
from workers.processes.messages import Failure, Message
from workers.runtimes.remote import access

# A call's time limit is counted from a sign that is at most this much older than the call.
_SIGN_SECONDS = 0.02


def main(end: int, lifeline: int) -> NoReturn:
    """Serve the worker until it hangs up. The arguments are a socket's and a pipe's descriptors."""
    _die_with_worker(lifeline)
    os.set_inheritable(end, False)
    # The log then shows where a model crashed or, when the worker sends this signal, hung.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, chain=True)
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    connection = socket.socket(fileno=end)
    # A fork that raises returns into this code, and must not answer in the model's place.
    os.register_at_fork(after_in_child=connection.close)
    channel = Channel(connection, messages.Request)
    status = 1
    try:
        if isinstance(first := channel.receive(), access.Grant):
            access.accept(first)
            first = channel.receive()
        if isinstance(first, messages.Inspect):
            _inspect(first, channel)
        elif isinstance(first, messages.Convert):
            from workers.optimization import converting

            converting.serve(first, channel)
        else:
            _Server(first, channel).serve()
    except BatchlineError as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        channel.send(Failure.of(error))
    except SystemExit as error:
        traceback.print_exc()
        status = error.code if isinstance(error.code, int) else 1
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        # Threads that the model started must not keep this process.
        os._exit(status)


def _inspect(request: messages.Inspect, channel: Channel) -> None:
    from workers.lifecycle.inspection import steps

    def send(report: msgspec.Struct) -> None:
        is_sign = isinstance(report, messages.Calling)
        channel.send(report if is_sign else messages.Inspected(msgspec.json.encode(report)))
        if getattr(report, "final", False):
            # The worker measures this process, and then ends it.
            channel.receive()

    path = Path(request.path)
    with explained(path):
        version = _version(request.version)
        _import_framework(version, path)
        if request.retest:
            steps.retest(version, path, request.device, send)
        else:
            sample = msgspec.json.decode(request.sample, type=TrainingSample | None)
            steps.inspect(version, path, request.device, send, sample)


class _Server:
    """Holds the loaded version, and the generations that are open."""

    def __init__(self, request: messages.Load, channel: Channel) -> None:
        self._channel = channel
        path = Path(request.path)
        with explained(path):
            version = _version(request.version)
            _import_framework(version, path)
            self._executor = load_version(version, path, request.device)
        self._generator = generator_of(self._executor)
        self._generations: dict[int, Generation] = {}
        self._signed_at = 0.0

    def serve(self) -> NoReturn:
        generator = self._generator
        limits = None
        if generator:
            limits = generator.max_cache_tokens, generator.cache_bytes, generator.prefill_tokens
        self._channel.send(messages.Loaded(self._executor.batches_a_claim, limits))
        while True:
            if reply := self._answer(self._channel.receive()):
                self._channel.send(reply)
            # An idle process holds no batch.
            del reply

    def _answer(self, request: messages.Request) -> Message | None:
        if isinstance(request, messages.Run):
            return self._run(request)
        if isinstance(request, messages.ListModules):
            return messages.Modules(imported_modules())
        assert self._generator
        if isinstance(request, messages.Open):
            sampling = msgspec.json.decode(request.sampling, type=Sampling)
            generation = Generation(request.prompt, sampling, request.pieces, owner=request.owner)
            generation.alone, generation.recording = request.alone, request.recording
            reply = self._generate(partial(self._generator.open, generation), [generation])
            if not isinstance(reply, Failure):
                self._generations[request.number] = generation
            return reply
        if isinstance(request, messages.Advance):
            steps = [(self._generations[number], count) for number, count in request.steps]
            return self._generate(partial(self._generator.advance, steps), [g for g, _ in steps])
        assert isinstance(request, messages.Close)
        self._generator.close(self._generations.pop(request.number))
        return None

    def _run(self, request: messages.Run) -> messages.Ran:
        if request.version:
            self._executor = self._executor.edited(_version(request.version))
        self._executor.max_items = request.max_items
        calls, cpu = Calls(self._sign), time.process_time()
        self._signed_at = began = time.monotonic()
        results = self._executor.run(messages.unpack_blocks(request.blocks), calls)
        seconds = time.monotonic() - began
        errors = {index: Failure.of(error) for index, error in results.errors.items()}
        blocks = messages.pack_blocks(results.blocks)
        return messages.Ran(blocks, errors, calls.timings, time.process_time() - cpu, seconds)

    def _sign(self) -> None:
        if time.monotonic() - self._signed_at > _SIGN_SECONDS:
            self._signed_at = time.monotonic()
            self._channel.send(messages.Calling())

    def _generate(self, call: Callable[[], None], generations: Sequence[Generation]) -> Message:
        """Call the generator, and report what became of the generations."""
        known, cpu = [len(generation.pieces) for generation in generations], time.process_time()
        try:
            call()
        except Exception as error:
            return Failure.of(as_result(error, self._executor.version, log=len(generations) == 1))
        progress = [
            messages.Progress(
                g.pieces[count:],
                Failure.of(g.error) if g.error else None,
                g.prompt_tokens,
                g.generated_tokens,
                g.cache_tokens,
                g.unread,
                g.cached_tokens,
                g.reasoning_tokens,
            )
            for g, count in zip(generations, known, strict=True)
        ]
        return messages.Advanced(progress, time.process_time() - cpu)


def _import_framework(version: Version, path: Path) -> None:
    with importing():
        make_runtime(version, path)


def _version(text: bytes) -> Version:
    return msgspec.json.decode(text, type=Version)


def _die_with_worker(lifeline: int) -> None:
    """Have the kernel signal this process group when the worker's end of the pipe closes.

    A watching thread would not run while native code holds the interpreter's lock.
    """
    # SIGIO ends a process on Linux; other systems ignore it unless it has a handler.
    signal.signal(signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else _exit)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    watch = select.poll()
    watch.register(lifeline, select.POLLIN)
    if watch.poll(0):
        _exit()


def _exit(*_: object) -> None:
    os.killpg(os.getpgrp(), signal.SIGKILL)
