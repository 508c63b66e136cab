"""The chaos run's checker must be able to fail. A server of the test's own plays each fault."""

import asyncio
import socket

import pytest
from aiohttp import web

from benchmarks.proof.callers import Callers, session
from benchmarks.proof.ledger import Ledger
from benchmarks.proof.model import answer

ITEMS = range(10, 12)


def ok(item, of=None, run=1):
    return {"id": str(item), "status": "ok", "outputs": {"y": answer(of or item), "run": [1, run]}}


def pending(item):
    return {"id": str(item), "status": "pending"}


def error(item):
    return {"id": str(item), "status": "error", "error": {"code": "deadline_exceeded"}}


def faults(ledger):
    return set(ledger.lost), ledger.doubled, ledger.crossed


@pytest.mark.parametrize(
    ("replies", "lost", "doubled", "crossed"),
    [
        pytest.param([[ok(10), pending(11)], [ok(10), ok(11)]], [], [], [], id="right"),
        pytest.param([], [10, 11], [], [], id="never answered"),
        pytest.param([[ok(10), pending(11)]], [11], [], [], id="left pending"),
        pytest.param([[ok(10), error(11)]], [11], [], [], id="an error"),
        pytest.param([[ok(10), ok(11)], [ok(10), ok(11, run=2)]], [], [11], [], id="overwritten"),
        pytest.param([[ok(10), error(11)], [ok(10), ok(11)]], [], [11], [], id="error replaced"),
        pytest.param([[ok(10), ok(11)], [ok(10), pending(11)]], [], [11], [], id="taken back"),
        pytest.param([[ok(10), ok(11, of=99)]], [11], [], [11], id="another's outputs"),
        pytest.param([[ok(11), ok(10)]], [10, 11], [], [10, 11], id="out of order"),
        pytest.param([[ok(10)]], [10, 11], [], [10, 11], id="a result short"),
    ],
)
def test_ledger_names_the_faulty_items(replies, lost, doubled, crossed):
    ledger = Ledger()
    ledger.send(ITEMS)
    for results in replies:
        ledger.read(ITEMS, results)
    assert faults(ledger) == (set(lost), set(doubled), set(crossed))
    assert ledger.clean == (not (lost or doubled or crossed))


def play(replies, act):
    """The callers after `act`, against a server that gives these replies in turn."""
    script = iter(replies)

    async def reply(request):
        status, body = next(script)
        return web.json_response(body, status=status)

    async def main():
        runner = web.ServerRunner(web.Server(reply))
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        async with session("key") as http:
            callers = Callers(http, [f"http://127.0.0.1:{listener.getsockname()[1]}"])
            await act(callers)
        await runner.cleanup()
        return callers

    return asyncio.run(main())


def test_refused_call_is_counted_and_tried_again():
    replies = [(503, {}), (200, {"results": [ok(10), ok(11)]})]
    callers = play(replies, lambda callers: callers.predict(ITEMS))
    assert callers.ledger.clean
    assert callers.retries == {"503": 1}


def test_call_that_ends_in_errors_is_lost_and_not_tried_again():
    replies = [(504, {"results": [error(10), error(11)]})]
    callers = play(replies, lambda callers: callers.predict(ITEMS))
    assert callers.ledger.lost == dict.fromkeys(ITEMS, "deadline_exceeded")


def test_accepted_request_that_vanishes_is_lost():
    callers = play([(202, {"id": "a"}), (404, {})], lambda callers: callers.request(ITEMS))
    assert callers.ledger.lost == dict.fromkeys(ITEMS, "GET answered 404")


def test_two_ids_for_one_idempotency_key_are_doubled():
    async def twice(callers):
        await callers.submit(ITEMS)
        await callers.submit(ITEMS)

    assert play([(202, {"id": "a"}), (202, {"id": "b"})], twice).ledger.doubled == set(ITEMS)
