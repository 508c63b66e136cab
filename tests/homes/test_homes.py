"""Today's code opens, whole, the home that each release made. `make.py` adds one."""

import json
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from tests.homes.contents import get, items, job_output, result, submit
from tests.support.pages import commands, run
from tests.support.processes import wait_until
from tests.support.stack import Stack

FOLDER = Path(__file__).parent
RELEASES = sorted(path.stem for path in FOLDER.glob("*.json"))
assert RELEASES


def unpack(name, folder):
    """A Stack on that release's home, where nothing runs yet. Its `record` is the release's."""
    stack = Stack(folder)
    # Debian 12's Python has no extraction filters, and later ones warn without them.
    subprocess.run(["tar", "-xzf", FOLDER / f"{name}.tar.gz", "-C", stack.home], check=True)
    stack.record = json.loads((FOLDER / f"{name}.json").read_text())
    stack.use_keys(stack.record["keys"]["predict"], stack.record["keys"]["manage"])
    return stack


def known_part(now, then):
    """`now` without the fields that were added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: known_part(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(known_part, now, then))
    return now


@pytest.fixture(scope="module", params=RELEASES)
def home(request, tmp_path_factory):
    stack = unpack(request.param, tmp_path_factory.mktemp("home"))
    try:
        stack.start_up()
        yield stack
    finally:
        stack.close()


def test_models_versions_aliases_history_and_keys_read_the_same(home):
    then = home.record["registry"]
    assert known_part({path: get(home, path) for path in then}, then) == then


@pytest.mark.parametrize("kind", ["finished", "queued"])
def test_stored_requests_have_their_results(home, kind):
    then = home.record[kind]
    assert known_part({path: result(home, path) for path in then}, then) == then


def test_finished_and_unfinished_jobs_have_their_output(home):
    if not (then := home.record.get("jobs")):
        pytest.skip("that release had no jobs")
    assert known_part({path: job_output(home, path) for path in then}, then) == then


def test_a_retry_finds_its_earlier_request(home):
    retried = dict(home.record["retried"])
    location = retried.pop("location")
    assert submit(home, **retried) == location
    assert result(home, location)["results"][0]["outputs"] == {"y": [21]}


def test_a_pending_version_becomes_ready(home):
    for path in home.record["pending"]:
        wait_until(lambda path=path: get(home, path)["status"] != "pending")
        assert get(home, path)["status"] == "ready"
    assert home.predict("late", {"x": [2]}).json()["results"][0]["outputs"] == {"y": [10]}


@pytest.mark.parametrize(
    ("key", "ref", "status"),
    [
        ("scale only", "scale", 200),
        ("scale only", "twice", 403),
        ("signing", "scale", 200),
        ("revoked", "scale", 401),
    ],
)
def test_keys_open_what_they_did(home, key, ref, status):
    headers = {"Authorization": f"Bearer {home.record['keys'][key]}"}
    reply = home.http.post(f"/api/v1/models/{ref}/predict", json=items({"x": [1]}), headers=headers)
    assert reply.status_code == status


def test_the_admin_logs_in_and_every_page_of_a_model_opens(home):
    assert "Password:" not in home.up.log
    with httpx.Client(base_url=home.url, trust_env=False, timeout=90) as browser:
        token = browser.get("/admin/login/").cookies["csrftoken"]
        form = {"username": "admin", "password": home.record["password"]}
        reply = browser.post("/admin/login/", data=form | {"csrfmiddlewaretoken": token})
        assert reply.status_code == 302
        for table in ("registeredmodel", "modelversion", "apikey"):
            listed = browser.get(f"/admin/registry/{table}/").text
            pages = set(re.findall(rf"/admin/registry/{table}/\d+/change/", listed))
            assert pages
            assert {browser.get(page).status_code for page in pages} == {200}


def test_a_stored_version_records_its_answers_at_its_next_load(home):
    assert home.predict("scale@1", {"x": [1]}).status_code == 200
    proof = get(home, "/api/v1/models/scale/versions/1")["proof"]
    assert proof["items"] > 0
    assert proof["packages"]["onnxruntime"] == version("onnxruntime")


def test_old_versions_can_still_be_released(home):
    path = "/api/v1/models/scale/aliases/next"
    assert home.http.put(path, json={"version": 3}, headers=home.manage_headers).status_code == 200
    assert home.predict("scale@next", {"x": [1]}).json()["results"][0]["outputs"] == {"y": [4]}


def test_a_back_up_restores_in_another_folder(home, make_stack):
    """Last, since it stops the home."""
    location = submit(home, "scale", items({"x": [5]}))
    assert home.up.terminate() == 0
    other = make_stack(start=False)
    other.home.rmdir()
    # A home's back-up holds SQLite, also when the suite runs on PostgreSQL.
    other.env.pop("BATCHLINE_DATABASE_URL", None)
    back_up, restore = commands("back-up", "One machine")
    run(back_up, home.env, other.folder)
    run(restore, other.env, other.folder)
    home.home.rename(home.folder / "lost")

    other.use_keys(home.key, home.manage_key)
    other.start_up()
    assert result(other, location)["results"][0]["outputs"] == {"y": [15]}
    assert other.predict("twice", {"x": [1]}).json()["results"][0]["outputs"] == {"y": [6]}
    then = home.record["finished"]
    assert known_part({path: result(other, path) for path in then}, then) == then
