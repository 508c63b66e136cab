"""How many admin and management requests Django works on at once."""

import asyncio

from inference.http.django_guard import guard

LIMIT = 256
SCOPE = {"path": "/admin/login/", "headers": []}
START = {"type": "http.response.start", "status": 200, "headers": []}


async def status_of(view):
    """The status that a caller gets, where Django reads the request and then runs `view`."""
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    async def django(scope, receive, send):
        await receive()
        await view(send)

    await guard(django, SCOPE, receive, send)
    return sent[0]["status"]


async def answer(send):
    await send(START)


async def work(send):
    await asyncio.Future()


async def wait_for_a_reader(send):
    await send(START)
    await asyncio.Future()


async def fail(send):
    raise OSError


async def status_beside(count, view):
    others = [asyncio.create_task(status_of(view)) for _ in range(count)]
    await asyncio.sleep(0)
    try:
        return await status_of(answer)
    finally:
        for other in others:
            other.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def test_requests_past_the_limit_are_refused_until_others_end_in_any_way():
    for view in (answer, fail, work, wait_for_a_reader):
        assert asyncio.run(status_beside(LIMIT - 1, view)) == 200
        assert asyncio.run(status_beside(LIMIT, work)) == 503


def test_replies_that_wait_to_be_read_keep_nobody_out():
    assert asyncio.run(status_beside(LIMIT, wait_for_a_reader)) == 200
