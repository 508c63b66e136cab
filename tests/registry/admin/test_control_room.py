"""Home, and the management API's routes for the same facts."""

from collections import Counter
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from batchline.core.errors import ModelError
from batchline.store.telemetry.counters import add_counts
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from registry.models import AliasMove, ModelVersion
from registry.releases import aliases
from registry.versions import publish
from tests.registry.frontends import Api, Refused


def fail(client, request, version):
    noted = FailureBuffer()
    noted.note(request, version, "someone", {0: ModelError("\x1b[2Jit broke")})
    add_failures(client, noted.take())
    add_counts(client, {version: Counter({"items:model_error": 1})})


def problems(api):
    listed = api("GET", "overview").json()["problems"]
    return [(p["kind"], p["model"]) for p in listed if p["kind"] != "system"]


def test_home_with_no_models_says_what_to_do(admin, redis_client):
    page = admin.client.get("/admin/").text
    assert "batchline register my-model" in page
    assert "start `batchline worker`" in page


def test_staff_with_no_permission_see_no_model_on_home(client, ready):
    ready("secret")
    client.force_login(User.objects.create_user("new", is_staff=True))
    page = client.get("/admin/")
    assert page.status_code == 200
    assert "secret" not in page.text


def test_a_model_with_a_problem_comes_before_a_busier_one(api, admin, ready, redis_client):
    for name in ("a-idle", "b-busy", "c-failing"):
        ready(name)
    # Callers' mistakes, and a few failures in many items, are no problem of ours.
    busy = {"items:ok": 1000, "items:invalid_input": 500, "items:model_error": 2}
    add_counts(redis_client, {"b-busy@1": Counter(busy)})
    fail(redis_client, "r", "c-failing@1")
    assert problems(api) == [("failures", "c-failing")]
    models = api("GET", "overview").json()["models"]
    assert [(m["name"], m["live"]) for m in models] == [
        ("c-failing", 1),
        ("b-busy", 1),
        ("a-idle", 1),
    ]
    page = admin.client.get("/admin/").text
    assert page.index("1 of 1 item failed") < page.index("33.4%</a>") < page.index("a-idle")


def test_a_failed_version_or_move_is_a_problem_until_another_follows(
    api, ready, onnx_file, redis_client
):
    first, _ = ready(), ready()
    publish.mark_failed(publish.create_version("m", onnx_file.parent, first.config), "no")
    aliases.finish_move(aliases.request_move("m", "live", 2, "ann"), "no")
    assert problems(api) == [("move", "m"), ("version", "m")]
    for table in (AliasMove, ModelVersion):
        table.objects.update(created_at=timezone.now() - timedelta(days=2))
    assert problems(api) == []
    for table in (AliasMove, ModelVersion):
        table.objects.update(created_at=timezone.now())
    api.set_alias("m", "live", ready().number)
    assert problems(api) == []


def test_a_key_sees_nothing_of_other_models(ready, redis_client):
    for name in ("mine", "other"):
        ready(name)
        fail(redis_client, f"of{name}", f"{name}@1")
    api = Api(models=["mine"])
    for path in ("overview", "failures", "lookup/ofmine"):
        text = api("GET", path).text
        assert "mine" in text
        assert "other" not in text
    assert api("GET", "lookup/ofother").status_code == 404


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("failures?limit=0", 400),
        ("failures?limit=501", 400),
        ("models/m/traffic?period=year", 400),
        ("models/m/traffic?version=x", 400),
        ("models/none/traffic", 404),
        ("models/none/failures", 404),
        ("lookup/%00", 404),
    ],
)
def test_a_bad_question_is_refused(api, ready, redis_client, path, status):
    ready()
    assert api("GET", path).status_code == status


def test_the_commands_read_the_home_and_print_no_control_character(cli, ready, redis_client):
    ready()
    fail(redis_client, "abc", "m@1")
    for arguments in (["failures"], ["failures", "m"], ["lookup", "abc"]):
        assert " [2Jit broke" in cli(*arguments)
    assert "100%" in cli("traffic")
    assert "100%" in cli("traffic", "m", "--version", 1)
    assert cli("traffic", "m", "--version", 2) == "No traffic in the last hour.\n"
    with pytest.raises(Refused, match="nothing is known of this request"):
        cli("lookup", "unknown")


def test_the_pages_open_and_say_so_when_redis_is_away(admin, api, cli, ready, settings, tmp_path):
    model = f"registry/registeredmodel/{ready().model_id}"
    settings.BATCHLINE_REDIS_URL = f"unix://{tmp_path}/none"
    for path in ("", f"{model}/change/", f"{model}/failures/", "failures/", "lookup/?id=a"):
        assert "Redis cannot be reached" in admin.client.get(f"/admin/{path}").text, path
    assert api("GET", "models/m/traffic").status_code == 503
    with pytest.raises(Refused, match="Redis cannot be reached"):
        cli("failures")
