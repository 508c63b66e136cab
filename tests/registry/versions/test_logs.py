"""A version's log, as the admin, the API and the CLI show it."""

import json
from types import SimpleNamespace

import pytest
import redis
from click.testing import CliRunner
from django.contrib.auth.models import Group

from batchline.cli import main
from batchline.core.config.version_config import VersionConfig
from batchline.store.telemetry.version_logs import LogLine, add_lines, read_lines
from registry.admin.pages import url_of
from registry.models import ModelVersion
from registry.redis_client import shared_redis
from registry.versions import publish
from tests.registry.frontends import Api, Refused


def say(version, *texts, progress=False):
    lines = [LogLine(1_700_000_000_123, "box", text, progress) for text in texts]
    add_lines(shared_redis(), version.uid, lines)


def texts(reply):
    return [line["text"] for line in reply.json()["lines"]]


@pytest.fixture
def pending(onnx_file):
    return publish.create_version("m", onnx_file.parent, VersionConfig())


@pytest.fixture
def no_redis(monkeypatch, tmp_path):
    away = redis.Redis.from_url(f"unix://{tmp_path}/none")
    monkeypatch.setattr("registry.versions.logs.shared_redis", lambda: away)
    # As if Redis failed just after it had listed a worker.
    monkeypatch.setattr("registry.queries.describe.why_unserved", lambda _: None)


def test_the_api_gives_the_lines_after_a_cursor(api, ready):
    version, other = ready(), ready()
    say(other, "not mine")
    empty = api("GET", "models/m/versions/1/logs").json()
    say(version, "one", "two")
    first = api("GET", f"models/m/versions/live/logs?after={empty['cursor']}").json()
    assert (first["model"], first["version"], len(first["lines"])) == ("m", 1, 2)
    line = {"time": "2023-11-14T22:13:20.123Z", "host": "box", "text": "one", "progress": False}
    assert first["lines"][0] == line
    after = f"models/m/versions/1/logs?after={first['cursor']}"
    assert api("GET", after).json() == first | {"lines": []}
    say(version, "three")
    assert texts(api("GET", after)) == ["three"]
    assert texts(api("GET", "models/m/versions/1/logs?limit=2")) == ["two", "three"]


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        ("1/logs?after=yesterday", 400),
        (f"1/logs?after={'9' * 30}-0", 400),
        ("1/logs?limit=0", 400),
        ("2/logs", 404),
        ("staging/logs", 404),
        ("A%00/logs", 404),
    ],
)
def test_the_api_refuses_a_bad_request(api, ready, rest, status):
    ready()
    assert api("GET", f"models/m/versions/{rest}").status_code == status


@pytest.mark.parametrize("rights", [{"scope": "predict"}, {"models": ["other"]}])
def test_a_key_that_may_not_manage_the_version_gets_no_log(ready, rights):
    say(ready(), "an input")
    assert Api(**rights)("GET", "models/m/versions/1/logs").status_code == 403


@pytest.mark.parametrize(
    ("group", "sees"), [("viewer", False), ("approver", False), ("publisher", True)]
)
def test_only_a_user_who_may_change_versions_sees_the_log(
    client, django_user_model, ready, group, sees
):
    version = ready()
    say(version, "a caller sent 4711")
    user = django_user_model.objects.create_user("ada", is_staff=True)
    user.groups.add(Group.objects.get(name=group))
    client.force_login(user)
    page = client.get(url_of(version), {"log": "all"})
    assert page.status_code == 200
    assert ("a caller sent 4711" in page.text) == sees


@pytest.mark.parametrize("status", ["pending", "ready", "failed"])
def test_a_version_of_any_status_shows_its_log_as_text(admin, cli, worker, pending, status):
    say(pending, "</pre><script>x</script>", "\x1b]0;title\x07")
    if status == "ready":
        worker.work()
    if status == "failed":
        publish.mark_failed(pending, "it broke")
    page = admin.client.get(url_of(pending)).text
    assert page.count("&lt;/pre&gt;&lt;script&gt;x&lt;/script&gt;") == 1
    assert "<script>x" not in page
    assert cli("logs", "m").splitlines() == [
        "2023-11-14T22:13:20.123Z box  </pre><script>x</script>",
        r"2023-11-14T22:13:20.123Z box  \x1b]0;title\x07",
    ]


def test_the_page_shows_the_last_lines_and_links_to_all(admin, pending):
    say(pending, *(f"line {n}." for n in range(201)))
    page = admin.client.get(url_of(pending)).text
    assert ("line 0." in page, "line 1." in page, "?log=all" in page) == (False, True, True)
    assert "line 0." in admin.client.get(url_of(pending), {"log": "all"}).text


def test_without_redis_a_version_still_has_its_page(admin, api, cli, onnx_file, no_redis):
    assert cli("register", "m", onnx_file) == "m@1\n"
    assert "Redis cannot be reached" in admin.client.get(url_of(ModelVersion.objects.get())).text
    assert api("GET", "models/m/versions/1/logs").status_code == 503
    with pytest.raises(Refused, match="Redis cannot be reached"):
        cli("logs", "m")


def test_following_prints_each_line_once_and_stays_with_its_version(cli, ready, monkeypatch):
    first, second = ready(), ready()
    say(first, "old", "last")
    steps = [lambda: first.aliases.update(version=second), lambda: say(first, "new"), lambda: None]

    def sleep(_):
        if not steps:
            raise KeyboardInterrupt
        say(second, "not mine")
        steps.pop(0)()

    monkeypatch.setattr("batchline.cli.logs.time", SimpleNamespace(sleep=sleep))
    printed = cli("logs", "m", "--follow", "--limit", 1, "--json")
    assert [json.loads(line)["text"] for line in printed.splitlines()] == ["last", "new"]


def test_register_shows_a_builds_progress_while_it_waits(worker, onnx_file, monkeypatch):
    steps = ["resolving", "installing"]

    def sleep(_):
        version = ModelVersion.objects.get()
        say(version, steps.pop(0), progress=True)
        say(version, "what the model prints")
        if not steps:
            worker.work()

    monkeypatch.setattr("batchline.cli.register.time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr("registry.queries.describe.why_unserved", lambda _: None)
    result = CliRunner().invoke(main, ["register", "m", str(onnx_file)])
    assert (result.stdout, result.stderr) == ("m@1\n", "resolving\ninstalling\n")


@pytest.mark.parametrize("path", ["models/m/versions/2", "models/m"])
def test_a_deleted_versions_log_goes(api, ready, path):
    ready()
    version, kept = ready(), ready("other")
    say(version, "gone")
    say(kept, "kept")
    assert api("DELETE", path).status_code == 204
    assert read_lines(shared_redis(), version.uid)[0] == []
    assert len(read_lines(shared_redis(), kept.uid)[0]) == 1
