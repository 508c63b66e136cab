"""What both clients do when a server fails them."""

import io
import json
import os
import threading

import pytest

import batchline
from batchline.client.connection import AsyncConnection, Connection
from batchline.codecs.generation import event
from tests.support.processes import free_port
from tests.support.receiver import HANG_UP, Receiver

ITEM = {"x": 1}
REPLY = {"id": "r", "model": "m", "version": 1, "status": "done"}
RESULTS = REPLY | {"results": [{"id": "0", "outputs": {"y": 2}}]}
PENDING = REPLY | {"status": "pending", "results": [{"id": "0"}]}


def reply(body, status=200, **headers):
    return status, headers, json.dumps(body).encode()


def refusal(code, status, after):
    return reply({"error": {"code": code, "message": "no"}}, status, **{"Retry-After": after})


def cut_short(body):
    return 200, {"Content-Length": len(body) + 1}, body


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that a client would have slept."""
    asked = []

    async def sleep(_, seconds):
        asked.append(seconds)

    for kind in Connection, AsyncConnection:
        monkeypatch.setattr(kind, "sleep", sleep)
    return asked


def test_pauses_grow_and_honour_retry_after(connect, pauses):
    failures = HANG_UP, 502, refusal("unavailable", 503, 7), refusal("rate_limited", 429, 1)
    with Receiver(*failures, reply(RESULTS)) as server:
        assert connect(server.url, "k").predict("m", ITEM, routing_key="ann")[0]["y"] == 2
    assert all(
        least <= s <= least * 1.25 for s, least in zip(pauses, [0.25, 0.5, 7, 2], strict=True)
    )
    assert {message.headers["batchline-routing-key"] for message in server.messages} == {"ann"}
    assert server.messages[0].headers["content-type"] == "application/vnd.batchline.binary"


@pytest.mark.parametrize(("after", "attempts"), [(3, 3), (3600, 1)])
def test_the_last_refusal_is_raised_with_its_retry_after(connect, after, attempts):
    with (
        Receiver(*[refusal("rate_limited", 429, after)] * 9) as server,
        pytest.raises(batchline.RateLimited) as raised,
    ):
        connect(server.url, "k", retries=2).predict("m", ITEM)
    assert (raised.value.retry_after, len(server.messages)) == (after, attempts)


def test_every_attempt_at_one_submit_has_one_key_and_one_body(connect):
    accepted = reply({"id": "r"}, 202)
    with Receiver(HANG_UP, 503, accepted, accepted) as server:
        client = connect(server.url, "k")
        assert client.submit("m", ITEM) == client.submit("m", ITEM) == "r"
    *attempts, other = [(m.headers["idempotency-key"], m.body) for m in server.messages]
    assert attempts == [attempts[0]] * 3
    assert other[0] != attempts[0][0]


def test_a_jobs_upload_is_sent_whole_again_with_its_key(connect, tmp_path):
    (tmp_path / "rows.csv").write_text("x\n1\n")
    with Receiver(HANG_UP, reply({"id": "j"}, 202)) as server:
        job = connect(server.url, "k").jobs.create("m", tmp_path / "rows.csv", [].append)
    first, second = server.messages
    assert job == {"id": "j"}
    assert first.headers["idempotency-key"] == second.headers["idempotency-key"]
    assert b"\r\n\r\nx\n1\n\r\n" in second.body


def test_a_pipe_is_uploaded_whole_at_each_attempt(connect):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(b"x\n1\n")
    with os.fdopen(reading), Receiver(HANG_UP, reply({"id": "j"}, 202)) as server:
        connect(server.url, "k").jobs.create("m", f"/dev/fd/{reading}", input_format="csv")
    assert [b"\r\n\r\nx\n1\n\r\n" in each.body for each in server.messages] == [True, True]


def test_a_jobs_idempotency_key_is_checked_as_a_requests_is(connect, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("x\n1\n")
    with Receiver(reply({"id": "j"}, 202)) as server:
        jobs = connect(server.url, "k").jobs
        assert jobs.create("m", rows, idempotency_key="café") == {"id": "j"}
        with pytest.raises(batchline.BadRequest, match="printable"):
            jobs.create("m", rows, idempotency_key="a\nb")


@pytest.mark.parametrize("answer", [HANG_UP, 504, refusal("unavailable", 503, 1)])
def test_a_rollback_that_may_have_happened_is_not_repeated(connect, answer):
    with Receiver(answer) as server, pytest.raises(batchline.Unavailable):
        connect(server.url, "k").roll_back("m", "live")
    assert len(server.messages) == 1


def test_register_does_not_pass_over_a_move_that_awaits_approval(connect):
    version = {"model": "m", "version": 2, "status": "ready", "warning": None, "aliases": []}
    log = reply({"lines": [], "cursor": "0-0"})
    answers = reply(version, 202), reply(version), log, reply({"status": "awaiting"}, 202)
    with Receiver(*answers) as server, pytest.raises(batchline.Conflict, match="awaits approval"):
        connect(server.url, "k").register("m", "hf:org/repo", alias="live", reason="better")
    assert server.messages[0].json()["source"] == "hf:org/repo"
    assert server.messages[3].json() == {"version": 2, "reason": "better"}


def test_a_change_that_reached_no_server_is_repeated(connect, pauses):
    with pytest.raises(batchline.Unavailable, match="no answer from"):
        connect(f"http://127.0.0.1:{free_port()}", "k").roll_back("m", "live")
    assert len(pauses) == 5


def test_a_silent_server_is_not_asked_again(connect):
    ended = threading.Event()
    with Receiver(lambda _: ended.wait(60) and 200) as server:
        with pytest.raises(batchline.Unavailable, match=r"(?i)time"):
            connect(server.url, "k", timeout=0.1).predict("m", ITEM)
        ended.set()
        assert len(server.wait(1)) == 1


def test_another_kind_of_server_is_named_as_such(connect):
    with (
        Receiver((200, {}, b"<html>")) as server,
        pytest.raises(batchline.BatchlineError) as raised,
    ):
        connect(server.url, "k").predict("m", ITEM)
    assert "not a batchline reply" in str(raised.value)


def test_wait_polls_until_the_end_or_its_timeout(connect):
    with Receiver(reply(PENDING), HANG_UP, reply(RESULTS), *[reply(PENDING)] * 2) as server:
        client = connect(server.url, "k")
        assert client.wait("r")[0].ok
        with pytest.raises(TimeoutError):
            client.wait("r", timeout=0)
        [result] = client.poll("r")
    assert (result.status, result.ok, result.error) == ("pending", False, None)


def test_a_broken_stream_goes_on_after_its_last_token(connect):
    first, second = (event({"id": "0", "text": t}, event="token", id=f"at-{t}") for t in "ab")
    rest = 200, {}, second + event(RESULTS, event="done")
    with Receiver(cut_short(first + second[:20]), HANG_UP, rest) as server:
        assert [t.text for t in connect(server.url, "k").stream("m", ITEM)] == ["a", "b"]
    assert [m.headers.get("last-event-id") for m in server.messages] == [None, "at-a", "at-a"]


def test_a_stream_that_cannot_resume_repeats_no_token(connect):
    with Receiver((200, {}, event({"id": "0", "text": "a"}, event="token"))) as server:
        tokens = connect(server.url, "k").stream("m", ITEM)
        assert next(tokens).text == "a"
        with pytest.raises(batchline.Unavailable, match="cut short"):
            next(tokens)
    assert len(server.messages) == 1


def test_a_download_appears_whole_or_not_at_all(connect, tmp_path):
    broken = cut_short(b"a longer start")
    with Receiver(broken, broken, broken, (200, {}, b"rows"), broken) as server:
        jobs = connect(server.url, "k", retries=1).jobs
        with pytest.raises(batchline.Unavailable):
            jobs.download("j", tmp_path / "out")
        assert list(tmp_path.iterdir()) == []
        jobs.download("j", tmp_path / "out")
        with pytest.raises(batchline.Unavailable):
            jobs.download("j", io.BytesIO())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"rows"]


def test_map_has_its_requests_in_flight_together(connect):
    three = threading.Barrier(3, timeout=60)

    def answer(_):
        three.wait()
        return reply(RESULTS)

    with Receiver(*[answer] * 3) as server:
        mapped = connect(server.url, "k").map("m", [ITEM] * 3, items_per_request=1, concurrency=3)
        assert [result["y"] for result in mapped] == [2] * 3


def test_map_gives_an_item_that_is_too_large_alone_an_error(connect):
    with Receiver(413, 413, reply(RESULTS)) as server:
        first, second = connect(server.url, "k").map("m", [ITEM] * 2)
    assert (type(first.error), first.version, second["y"]) == (batchline.TooLarge, None, 2)
