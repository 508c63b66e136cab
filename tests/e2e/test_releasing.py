"""The gate, with two real workers and callers that never pause."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.models import scale_onnx

EXAMPLE = {"inputs": {"x": 10}}


@pytest.fixture(scope="module")
def site(make_module_stack):
    """Version N of m multiplies by N. Only one worker can have version 3."""
    site = make_module_stack()
    # Before there are versions, or it would load those of the first.
    site.start_worker()
    site.worker.wait_until(lambda: sum(w["ready"] for w in workers(site)) == 2, "two workers")
    for number in (1, 2, 3):
        model = scale_onnx(site.folder / str(number), number).read_bytes()
        fields = {"config": str({"examples": [EXAMPLE | {"outputs": {"y": 10 * number}}]})}
        files = {"file": ("model.onnx", model)}
        assert manage(site, "POST", "versions", data=fields, files=files).status_code == 202
        site.worker.wait_until(
            lambda: manage(site, "GET", "versions").json()["results"][0]["status"] == "ready",
            "ready",
        )
    (stored,) = [p for p in site.home.glob("artifacts/*/model.onnx") if p.read_bytes() == model]
    stored.write_bytes(b"damaged")
    return site


def manage(site, method, path, **request):
    headers = site.manage_headers
    return site.http.request(method, f"/api/v1/models/m/{path}", headers=headers, **request)


def move(site, number, alias="live"):
    return manage(site, "PUT", f"aliases/{alias}", json={"version": number})


def workers(site):
    listed = site.http.get("/api/v1/status", headers=site.manage_headers).json()["workers"]
    return [worker for worker in listed if worker["takes_work"]]


def test_every_worker_is_warm_before_the_alias_moves(site):
    assert sum("m@2" in worker["loaded"] for worker in workers(site)) == 1
    done = move(site, 2, "staging").json()
    assert all("m@2" in worker["loaded"] for worker in workers(site))
    reports = manage(site, "GET", f"moves/{done['id']}").json()["workers"]
    assert {(r["worker"], r["status"]) for r in reports} == {
        (w["id"], "warm") for w in workers(site)
    }


def test_twenty_moves_under_load_lose_no_request(site):
    stop, numbers, answers = threading.Event(), count(), []

    def call():
        while not stop.is_set():
            x = next(numbers)
            answers.append((x, site.predict("m", {"x": x})))

    with ThreadPoolExecutor(3) as callers:
        calling = [callers.submit(call) for _ in range(3)]
        try:
            live = 1
            for target in [2, 1] * 5 + [3] + [2, 1] * 4 + [2]:
                reply = move(site, target)
                if target == 3:
                    assert (reply.status_code, "digest differs" in reply.text) == (409, True)
                else:
                    assert reply.status_code == 200, reply.text
                    live = target
                assert site.predict("m", {"x": 1}).json()["version"] == live
        finally:
            stop.set()
    assert [future.exception() for future in calling] == [None] * 3
    assert {reply.status_code for _, reply in answers} == {200}
    bodies = [(x, reply.json()) for x, reply in answers]
    assert all(body["results"][0]["outputs"] == {"y": x * body["version"]} for x, body in bodies)
    assert {body["version"] for _, body in bodies} == {1, 2}


def test_an_example_that_gives_another_output_fails_the_gate(site):
    def expect(y):
        config = {"examples": [EXAMPLE | {"outputs": {"y": y}}]}
        assert manage(site, "PATCH", "versions/2", json={"config": config}).status_code == 200

    expect(21)
    refused = move(site, 2, "checked")
    expect(20)
    assert "examples[0].outputs.y: expected 21.0, got 20.0" in refused.json()["error"]["message"]
    assert manage(site, "GET", "aliases/checked").status_code == 404
    assert move(site, 2, "checked").status_code == 200


def test_of_moves_that_expect_the_same_version_one_wins(site):
    def put(number):
        body = {"version": number, "expected_version": 0}
        return manage(site, "PUT", "aliases/raced", json=body)

    with ThreadPoolExecutor(6) as movers:
        replies = list(movers.map(put, [1, 2] * 3))
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 5
    (won,) = [reply.json() for reply in replies if reply.is_success]
    assert site.predict("m@raced", {"x": 1}).json()["version"] == won["version"]


def test_the_remote_cli_lists_and_waits_for_approval(site):
    def remote(*arguments, key=site.manage_key):
        env = {"BATCHLINE_URL": site.url, "BATCHLINE_API_KEY": key}
        return site.cli(*arguments, env=env, check=False)

    ann, bob = site.python(
        "from registry.auth.keys import create_key\n"
        "for name in ('ann', 'bob'):\n"
        "    print(create_key(name, scope='manage', owner=name, may_approve=True)[1])"
    ).split()
    assert move(site, 1, "guarded").is_success
    assert manage(site, "POST", "aliases/guarded/protect").is_success
    asked = remote("alias", "set", "m", "guarded", 2, "--reason", "better", key=ann)
    assert (asked.returncode, asked.stdout) == (3, "")
    assert remote("alias", "approve", "m", asked.stderr.split()[-1], key=bob).stdout == "m@2\n"
    newest = remote("alias", "history", "m", "guarded").stdout.splitlines()[1]
    assert newest.split()[-4:] == ["done", "key:ann", "key:bob", "better"]


def test_a_version_with_queued_items_is_not_deleted(site):
    for worker in site.processes:
        if worker.log_path.name.startswith("worker"):
            worker.kill()
    queued = site.http.post("/api/v1/models/m@3/requests", json={"items": [EXAMPLE]})
    assert queued.status_code == 202
    assert "needed by 1 queued item" in manage(site, "DELETE", "versions/3").text
