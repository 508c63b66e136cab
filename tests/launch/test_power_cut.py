"""What is acknowledged is on disk. A power cut keeps only what was synced, so syncs are watched."""

import pytest

from tests.support.probe import Probe, background, results
from tests.support.processes import free_port, wait_until

# Each sync of Redis's file logs the size that it covers, and ends when the test lets it.
WEB_WITH_HELD_SYNCS = """
import os, time
from pathlib import Path
real = os.fsync
def fsync(fd):
    if os.readlink(f"/proc/self/fd/{{fd}}").endswith(".incr.aof"):
        with open("syncs", "a") as log:
            print(os.fstat(fd).st_size, file=log)
        while Path("held").exists():
            time.sleep(0.01)
        if Path("failing").exists():
            raise OSError(28, "No space left on device")
    real(fd)
os.fsync = fsync
from batchline.cli import main
main(["serve", "--port", "{port}"])
"""


@pytest.fixture(scope="module")
def served(make_module_stack):
    stack = make_module_stack(start=False, BATCHLINE_ALLOW_CODE=1)
    stack.start_redis()
    stack.migrate()
    stack.start_worker()
    port = free_port()
    stack.web = stack.start_python(WEB_WITH_HELD_SYNCS.format(port=port))
    stack.url = stack.http.base_url = f"http://127.0.0.1:{port}"
    stack.wait_ready()
    return Probe(stack, "double")


@pytest.fixture
def probe(served):
    (served.stack.folder / "syncs").write_text("")
    yield served
    for name in ("held", "failing"):
        (served.stack.folder / name).unlink(missing_ok=True)


def syncs(probe):
    return [int(size) for size in (probe.stack.folder / "syncs").read_text().split()]


def test_202_follows_a_sync_that_requests_share_and_no_waiting_caller_waits_for(probe):
    held = probe.stack.folder / "held"
    held.touch()
    retry = {"Idempotency-Key": "first"}
    posts = [background(probe.post, "requests", 100, headers=retry)]
    wait_until(lambda: syncs(probe) or posts[0].done(), "the first sync")
    posts += [background(probe.post, "requests", 100, headers=retry)]
    posts += [background(probe.post, "requests", value) for value in range(101, 111)]
    wait_until(lambda: len(probe.seen) == 11, "all to be queued and run")
    assert results(probe.predict(4)) == [8]
    assert not any(post.done() for post in posts)

    held.unlink()
    assert [post.result().status_code for post in posts] == [202] * 12
    first, second, *for_a_late_retry = syncs(probe)
    assert len(for_a_late_retry) <= 1
    [file] = probe.stack.home.glob("redis/appendonlydir/*.incr.aof")
    ids, written = [post.result().json()["id"].encode() for post in posts], file.read_bytes()
    assert ids[0] in written[:first]
    assert all(id in written[:second] for id in ids)


def test_a_request_whose_sync_fails_is_not_acknowledged_until_one_succeeds(probe):
    failing, retry = probe.stack.folder / "failing", {"Idempotency-Key": "second"}
    failing.touch()
    for _ in range(2):
        response = probe.post("requests", 3, headers=retry)
        assert response.status_code == 503
        assert "disk" in response.text
    failing.unlink()
    assert probe.post("requests", 3, headers=retry).status_code == 202
