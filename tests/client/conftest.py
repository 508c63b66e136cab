import asyncio
import inspect

import pytest

import batchline
from tests.support import models
from tests.support.generation import register_letters


class Awaited:
    """An AsyncClient behind blocking calls, so that one test checks both clients."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        found = getattr(self._target, name)
        if not callable(found):
            return Awaited(found, self._runner)

        def call(*arguments, **options):
            begun = found(*arguments, **options)
            return self._each(begun) if inspect.isasyncgen(begun) else self._run(begun)

        return call

    def _run(self, awaitable):
        return self._runner.get_loop().run_until_complete(awaitable)

    def _each(self, values):
        try:
            while (value := self._run(anext(values, None))) is not None:
                yield value
        finally:
            self._run(values.aclose())


@pytest.fixture(params=["Client", "AsyncClient"])
def connect(request):
    """`connect(url, key, **options)` gives a client of each kind in turn."""
    made = []

    def make(*arguments, **options):
        client = getattr(batchline, request.param)(*arguments, **options)
        made.append(client if request.param == "Client" else Awaited(client, runner))
        return made[-1]

    with asyncio.Runner() as runner:
        yield make
        for client in made:
            client.close()


@pytest.fixture
def client(connect, stack):
    return connect(stack.url, stack.key)


@pytest.fixture(scope="session")
def manager(stack):
    with batchline.Client(stack.url, stack.manage_key) as client:
        yield client


@pytest.fixture(scope="session")
def linear(manager, tmp_path_factory):
    return manager.register("client-linear", models.linear_onnx(tmp_path_factory.mktemp("linear")))


@pytest.fixture(scope="session")
def writer(stack):
    return register_letters(stack, "writer")
