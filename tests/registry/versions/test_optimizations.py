"""Asking for an optimization, and what is shown of it. A stand-in does the worker's part."""

import json
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group, User
from django.test import Client

from batchline.core.config.inferred import settings_of
from batchline.core.config.version_config import parse_config
from batchline.core.optimization import CandidateReport, Deviation, OptimizationReport
from registry.models import Alias, Artifact, ModelVersion, Optimization
from registry.versions import edits, optimizations
from registry.versions.choices import Choices, starting_config
from tests.registry.frontends import Api, Refused, uploaded

REPORT = OptimizationReport(
    "onnx is <b>faster</b>.",
    "onnx",
    [
        CandidateReport(
            "onnx", "chosen", "", False, 2.5, 4000, 3, 2, 2**20, None, Deviation(50, 1, 1)
        )
    ],
)


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x\nprivate\n")
    return path


@pytest.fixture
def finish(onnx_file, worker):
    """Begin the one optimization, and return a function that makes its version."""

    def begin(config=None, exact=False):
        row = Optimization.objects.get()
        attempt = optimizations.attempt_of(row.pk, optimizations.begin_attempt(row))
        made = (onnx_file.parent, config or row.original.config, None, REPORT, exact)
        (onnx_file.parent / "converted.txt").touch()
        return lambda: (optimizations.register_result(attempt, *made), worker.work())

    return begin


def while_waiting(monkeypatch, sleep):
    clock = SimpleNamespace(sleep=lambda _: sleep(), monotonic=lambda: 0)
    monkeypatch.setattr("batchline.client.optimizing.time", clock)


def holds_data(store):
    return any(b"private" in file.read_bytes() for file in store.rglob("*") if file.is_file())


def post(api, data, /, **fields):
    form = {"version": 1, "data": uploaded(data)} | fields
    return api.client.post("/api/v1/models/m/optimizations", form)


def test_the_command_prints_the_report_and_moves_no_alias(
    ready, cli, data, finish, monkeypatch, store
):
    ready()
    while_waiting(monkeypatch, lambda: finish()())
    lines = cli("optimize", "m", "--data", data, "--allow-loss").splitlines()
    assert " ".join(lines[1].split()) == (
        "onnx chosen 2.5 ms 4,000 3x lone, 2x batched 1 MiB largest 0, 1 of 50 labels changed"
    )
    assert lines[-1] == "It is m@2. To serve it: batchline alias set m live 2"
    assert (Alias.objects.get().version.number, holds_data(store)) == (1, False)

    Optimization.objects.all().delete()
    found = json.loads(cli("optimize", "m@1", "--json"))
    assert (found["version"], found["report"]["chosen"]) == (2, "onnx")


def test_an_interrupt_cancels_it(ready, cli, data, monkeypatch, store):
    def interrupt():
        assert holds_data(store)
        raise KeyboardInterrupt

    ready()
    while_waiting(monkeypatch, interrupt)
    with pytest.raises(Refused):
        cli("optimize", "m", "--data", data)
    assert (Optimization.objects.get().status, holds_data(store)) == ("cancelled", False)


def test_a_second_request_is_refused_until_the_first_is_cancelled(ready, api, data, finish):
    ready()
    first = post(api, data, allow_loss="true")
    assert (first.status_code, first.json()["allow_loss"]) == (202, True)
    assert post(api, data).status_code == 409
    assert Artifact.objects.count() == 2
    late = finish()
    route = first["Location"].removeprefix("/api/v1/")
    assert api("POST", f"{route}/cancel").json()["status"] == "cancelled"
    late()
    assert ModelVersion.objects.count() == Artifact.objects.count() == 1
    assert api("POST", "models/m/optimizations", {"version": 1}).status_code == 202
    assert api("GET", "models/m/optimizations").json()["count"] == 2


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"version": 9}, 404), ({"data": "rows.csv"}, 400), ({"allow_los": 1}, 400)],
)
def test_a_bad_request_stores_nothing(ready, api, data, fields, status, store):
    ready()
    assert post(api, data, **fields).status_code == status
    assert (Optimization.objects.count(), holds_data(store)) == (0, False)


@pytest.mark.parametrize("whole_model", [False, True])
def test_deleting_the_original_ends_it_and_deletes_its_data(
    ready, api, data, finish, store, whole_model
):
    ready()
    second = ready()
    post(api, data, version=2)
    late = finish()
    edits.delete_model(second.model) if whole_model else edits.delete_version(second)
    late()
    assert not holds_data(store)
    assert ModelVersion.objects.count() == Artifact.objects.count() == (not whole_model)


def test_the_new_version_keeps_its_report_when_the_original_goes(ready, api, data, finish):
    ready()
    second = ready()
    post(api, data, version=2)
    finish()()
    edits.delete_version(second)
    made = api("GET", "models/m/versions/3").json()
    assert (made["parent"], made["optimization"]["report"]["chosen"]) == ("m@2", "onnx")


def test_a_loss_that_was_found_is_not_forgotten_when_other_rows_miss_it(ready, api, data, finish):
    ready()
    for exact, tag in [(True, "exact"), (False, "lossy"), (True, "lossy")]:
        Optimization.objects.all().delete()
        post(api, data)
        finish(exact=exact)()
        assert Optimization.objects.get().version.tags == {"optimized": tag}


def test_the_next_upload_starts_from_the_originals_runtime_options(ready, api, data, finish):
    converted = (original := ready()).config
    chosen = {"runtime_options": {"missing": -999}}
    original.config = parse_config({"runtime": "xgboost"} | chosen)
    original.chosen_json = Choices(settings_of(parse_config(chosen))).as_json()
    original.save()
    post(api, data)
    finish(converted)()
    start = starting_config(ModelVersion.objects.get(number=2))
    assert (start.runtime, start.runtime_options) == ("xgboost", {"missing": -999})


@pytest.mark.parametrize(
    ("server", "key", "trusted"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_trust_is_inherited_only_by_one_who_may_grant_it(
    ready, data, finish, settings, server, key, trusted
):
    settings.BATCHLINE_ALLOW_CODE = server
    ready()
    ModelVersion.objects.update(trusted=True)
    post(Api(may_trust_code=key), data)
    finish()()
    assert ModelVersion.objects.get(number=2).trusted == trusted


def test_a_viewer_reads_the_report_and_can_neither_ask_nor_cancel(ready, admin, data, finish):
    page = f"modelversion/{ready().pk}"
    user = User.objects.create_user("viewer", is_staff=True)
    user.groups.add(Group.objects.get(name="viewer"))
    (viewer := Client()).force_login(user)
    assert viewer.post(f"/admin/registry/{page}/optimize/").status_code == 403

    assert "Waiting for a worker" in admin.post(f"{page}/optimize", data=uploaded(data)).text
    asked = {"optimization": Optimization.objects.get().uid}
    assert viewer.post(f"/admin/registry/{page}/stop_optimizing/", asked).status_code == 403
    assert 'class="badge cancelled"' in admin.post(f"{page}/stop_optimizing", **asked).text

    Optimization.objects.all().delete()
    admin.post(f"{page}/optimize", allow_loss="on")
    finish()()
    text = viewer.get(f"/admin/registry/{page}/change/").text
    assert "onnx is &lt;b&gt;faster" in text
    assert "1 of 50 labels changed" in text
