"""`up` on a small disk that fills."""

import os
import signal

import psutil
import pytest

from tests.support.models import scale_onnx
from tests.support.probe import finished, results
from tests.support.small_disk import small_disk


@pytest.fixture
def site(make_stack):
    stack = make_stack(start=False)
    with small_disk(stack.home) as stack.disk:
        stack.start_up()
        stack.register("double", scale_onnx(stack.folder / "model"))
        yield stack


def submit(site, x):
    body = {"items": [{"inputs": {"x": x}}] * 20}
    return site.http.post("/api/v1/models/double/requests", json=body)


def submit_until(site, status, accepted):
    """Note each request that is accepted, up to a reply with this status, and return that."""

    def attempt():
        reply = submit(site, x := len(accepted))
        assert reply.status_code in (202, 503), reply.text
        if reply.status_code == 202:
            accepted[reply.headers["Location"]] = [2 * x] * 20
        return reply.status_code == status and [reply]

    return site.up.wait_until(attempt, f"a {status}")[0]


def test_nothing_accepted_is_lost_however_often_the_disk_fills(site):
    redis, accepted = site.redis_client(), {}
    # Only a file that a rewrite has opened gets a gap.
    redis.bgrewriteaof()
    site.up.wait_until(lambda: not redis.info()["aof_rewrite_in_progress"], "the rewrite")
    for _ in range(2):
        submit_until(site, 202, accepted)
        site.disk.fill()
        assert "disk" in submit_until(site, 503, accepted).json()["error"]["message"]
        site.disk.free()
    submit_until(site, 202, accepted)
    site.disk.fill()
    submit_until(site, 503, accepted)

    # With `up` held, the gap is still there when Redis dies.
    site.up.send_signal(signal.SIGSTOP)
    site.disk.free()
    site.up.wait_until(lambda: redis.info()["aof_last_write_status"] == "ok", "Redis to write")
    site.up.wait_until(lambda: "has yet to rewrite" in submit(site, 0).text, "the gap to be seen")
    left = site.up.children()
    site.up.kill()
    psutil.wait_procs(left, 30)

    site.start_up()
    assert {location: finished(site, location) for location in accepted} == accepted


def test_a_full_disk_is_named_and_deleting_makes_room(site):
    large = scale_onnx(site.folder / "large")
    (padding := site.folder / "large/padding.bin").write_bytes(os.urandom(8 * 2**20))
    site.register("large", large.parent)
    site.disk.fill()
    # Use up what room the database's files have left inside.
    for number in range(10_000):
        reply = site.http.post(
            "/api/v1/keys", json={"name": str(number)}, headers=site.manage_headers
        )
        if reply.status_code != 201:
            break
    upload = site.http.post(
        "/api/v1/models/other/versions",
        files={"file": ("model.onnx", padding.read_bytes())},
        headers=site.manage_headers,
    )
    for refused in (reply, upload, submit_until(site, 503, {}), site.predict("double", {"x": 1})):
        assert refused.status_code == 503
        assert "disk" in refused.json()["error"]["message"]
    problems = site.http.get("/api/v1/status").json()["problems"]
    assert "Redis cannot write to its disk" in problems[0]
    assert "home and artifact store: the disk is full" in problems[1]
    assert "the disk is full" in site.cli("key", "create", "one-more", check=False).stderr

    site.cli("model", "delete", "large", "--yes")
    submit_until(site, 202, {})
    assert results(site.predict("double", {"x": 4})) == [8]


def test_up_stops_and_starts_on_a_full_disk(site):
    accepted = {}
    submit_until(site, 202, accepted)
    site.disk.fill()
    submit_until(site, 503, accepted)
    assert site.up.terminate() == 0
    site.disk.fill()
    site.start_up()
    assert {location: finished(site, location) for location in accepted} == accepted
