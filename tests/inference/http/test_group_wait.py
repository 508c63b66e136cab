"""When a request waits for others to join its group."""

import asyncio
from types import SimpleNamespace

import pytest

from inference.http.fastpath import coalescing


@pytest.mark.parametrize(("version", "started"), [("of constant cost", 2), (None, 3)])
def test_a_third_request_waits_only_if_it_could_be_joined(monkeypatch, version, started):
    monkeypatch.setattr(coalescing, "_MAX_WAIT_SECONDS", 3600)
    answering, tasks, answered = [], [], asyncio.Event()

    class Joiner:
        HEADERS = ()

        def __init__(self, request):
            self.version = lambda: version

    class Caller:
        def spawn(self, job):
            tasks.append(asyncio.create_task(job))

        async def answer(self):
            answering.append(self)
            await answered.wait()

    async def arrive_in_turn():
        head = SimpleNamespace(group_key="k", joiner=Joiner, scope={"headers": []}, params={})
        for _ in range(3):
            coalescing.coalesce(head, Caller())
            await asyncio.sleep(0)
        count = len(answering)
        answered.set()
        while tasks:
            await tasks.pop()
        assert len(answering) == 3
        return count

    assert asyncio.run(arrive_in_turn()) == started
