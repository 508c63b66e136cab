"""Tests that `batchline apply` makes the registry match a file, and does nothing else."""

import hashlib
import json
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from registry.apply.spec import read_spec
from registry.models import Alias, AliasMove, ModelVersion, RegisteredModel, Requirement
from registry.releases import aliases, approvals, challengers
from registry.sources import hub
from registry.teams.teams import create_team
from registry.versions import edits
from tests.registry.releases.test_pins import steps
from tests.support.models import python_model, write_files
from tests.support.pages import ROOT

NOTHING = "Nothing to change: the installation matches the file.\n"
HOLDOUT = {"holdout": {"file": "holdout.csv", "label": "y"}}


def one(source="x2.onnx", live=None, **version):
    """A model with one version, which is live."""
    alias = {"version": "a"} | (live or {})
    return {"versions": {"a": {"source": source, **version}}, "aliases": {"live": alias}}


def at(name="m", alias="live"):
    return Alias.objects.get(model__name=name, name=alias).version


def numbers(name="m"):
    return sorted(ModelVersion.objects.filter(model__name=name).values_list("number", flat=True))


def writes(queries):
    """The statements that change a table, other than the outbox of announcements."""
    changing = (q["sql"] for q in queries if q["sql"].startswith(("INSERT", "UPDATE", "DELETE")))
    return [sql for sql in changing if "unannouncedchange" not in sql]


def test_a_dry_run_and_a_second_run_write_nothing(apply):
    model = {
        "description": "Doubles.",
        "tags": {"owner": "ann", "pii": False},
        "other_names": ["org/m"],
        "versions": {
            "old": "x2.onnx",
            "new": {"source": "x3.onnx", "metrics": {"auc": 0.5}, "params": {"depth": None}},
        },
        "aliases": {"staging": "old", "live": {"version": "new", "protected": True}},
    }
    with CaptureQueriesContext(connection) as queries:
        plan = apply("--dry-run", m=model).stdout
    assert writes(queries) == []
    assert "+ m: register new from x3.onnx" in plan
    assert apply().stdout == plan
    row = RegisteredModel.objects.get()
    assert (row.description, row.tags) == ("Doubles.", {"owner": "ann", "pii": "false"})
    assert (at().artifact.paths, at().metrics) == (["x3.onnx"], {"auc": 0.5})
    assert at(alias="staging").artifact.paths == ["x2.onnx"]
    # `live` was never at the other version.
    assert AliasMove.objects.filter(alias="live", kind="move").count() == 1
    with CaptureQueriesContext(connection) as queries:
        assert apply().stdout == NOTHING
    assert writes(queries) == []


def test_a_version_that_was_registered_by_hand_is_found_whatever_its_number(apply, run, repo):
    for factor in (3, 2, 4):
        run("register", "m", repo / f"x{factor}.onnx")
    assert "move it from version 1 to a (version 2)" in apply(m=one()).stdout
    assert (at().number, numbers()) == (2, [1, 2, 3])


def test_new_files_make_a_version_and_a_revert_goes_back_to_the_old_one(apply):
    apply(m=one())
    apply("--reason", "commit 1f3", m=one("x3.onnx"))
    assert (at().number, AliasMove.objects.latest("pk").reason) == (2, "commit 1f3")
    apply(m=one())
    assert (at().number, numbers()) == (1, [1, 2])


def test_batching_is_edited_in_place_and_other_settings_make_a_version(apply):
    apply(m=one(config={"batching": {"max_items": 8, "max_delay_ms": 2}}))
    assert (
        "config.batching.max_items: 16"
        in apply(m=one(config={"batching": {"max_items": 16}})).stdout
    )
    assert (at().config.batching.max_items, at().config.batching.max_delay_ms) == (16, 0)
    edits.edit_version(at(), {"batching": {"max_items": 4}}, trust_code=False, edited_by="ann")
    apply()
    assert (at().config.batching.max_items, numbers()) == (16, [1])
    apply(m=one(config={"runtime_options": {"threads": 1}}))
    assert (at().number, at().config.runtime_options) == (2, {"threads": 1})
    apply(m=one())
    assert at().config.runtime_options == {}
    # What the inspection filled in, and defaults, may be written out.
    whole = {"runtime": "onnx", "pool": "default", "batching": {"max_items": 64}}
    assert apply(m=one(config=whole)).stdout == NOTHING


def test_a_setting_that_the_inspection_chooses_is_not_reset_in_place(apply):
    apply(m=one(config={"batching": {"timeout_ms": 600_000}}))
    assert "+ m: register a" in apply(m=one()).stdout
    assert apply().stdout == NOTHING


def test_an_edit_never_reaches_an_alias_that_the_file_does_not_point_at_it(apply):
    apply(m=one())
    small = {"source": "x2.onnx", "config": {"batching": {"max_items": 2}}}
    apply(m={"versions": {"a": small}, "aliases": {"staging": "a"}})
    assert (at().config.batching.max_items, at(alias="staging").number) == (64, 2)


def test_two_labels_on_the_same_files_keep_a_version_each(apply):
    def model(live):
        small = {"source": "x2.onnx", "config": {"batching": {"max_items": 2}}}
        twins = {name: {"source": "x2.onnx", "tags": {"is": name}} for name in ("a", "b")}
        return {"versions": {"small": small, **twins}, "aliases": {"live": live}}

    apply(m=model("a"))
    assert apply().stdout == NOTHING
    apply(m=model("b"))
    assert at().tags == {"is": "b"}
    apply(m=model("small"))
    assert (at().config.batching.max_items, numbers()) == (2, [1, 2, 3])
    assert apply().stdout == NOTHING


@pytest.mark.parametrize("more", [{}, {"tags": {"k": "v"}}, {"example": "train.csv"}])
def test_a_label_that_asks_for_less_does_not_take_its_twins_version(apply, repo, more):
    (repo / "train.csv").write_text("a,b\n1.5,2\n")
    versions = {"a": "x2.onnx", "b": {"source": "x2.onnx"} | more}
    apply(m={"versions": versions, "aliases": {} if more else {"next": "b"}})
    assert apply().stdout == NOTHING


def test_other_training_rows_make_a_version(apply, repo):
    (repo / "train.csv").write_text("a,b\n1.5,2\n")
    apply(m=one(example="train.csv"))
    assert apply().stdout == NOTHING
    (repo / "train.csv").write_text("a,b\n1.5,3\n")
    assert "register a" in apply("--dry-run").stdout


def test_a_change_in_another_tools_settings_is_seen(apply, repo):
    def triton(items):
        settings = f'backend: "onnxruntime"\nmax_batch_size: {items}'
        files = {"config.pbtxt": settings, "1/model.onnx": (repo / "x2.onnx").read_bytes()}
        write_files(repo / "triton", files)

    triton(8)
    apply(m=one("triton"))
    assert apply().stdout == NOTHING
    triton(4)
    apply()
    assert at().config.batching.max_items == 4


def test_a_hubs_model_with_its_commit_and_digest_is_fetched_only_once(apply, repo, monkeypatch):
    source, fetched = "hf:org/repo@" + "c" * 40, []

    def download(*arguments):
        fetched.append(arguments[0])
        return {"model.onnx": repo / "x2.onnx"}, source

    monkeypatch.setattr(hub, "download", download)
    digest = "sha256:" + hashlib.sha256((repo / "x2.onnx").read_bytes()).hexdigest()
    apply(m=one(source, digest=digest))
    assert (apply().stdout, fetched) == (NOTHING, [source])


def test_a_protected_alias_waits_for_approval_and_is_asked_once(apply, worker):
    apply(m=one())
    asked = apply(m=one("x3.onnx", {"protected": True}), status=3)
    move = AliasMove.objects.get(status="awaiting")
    assert f"batchline alias approve m {move.pk}" in asked.stderr
    assert apply(status=3).stdout.startswith("? m@live: move it from version 1 to a (version 2)")
    assert (at().number, AliasMove.objects.latest("pk")) == (1, move)
    assert f"batchline alias reject m {move.pk}" in apply(m=one()).stderr
    approvals.approve(move, "bob")
    worker.work()
    assert apply("--prune", m=one("x3.onnx")).stdout == NOTHING
    apply(m=one("x3.onnx", {"protected": False}), status=3)
    assert Alias.objects.get().protected


def test_a_failed_gate_holds_up_its_model_and_pipelines_and_no_other(apply, worker):
    apply(m=one(), old=one())
    worker.gate_error = "it ran out of memory"
    result = apply("--prune-models", p=one("p.yaml"), m=one("x3.onnx"), other=one(), status=1)
    assert "it ran out of memory" in result.stderr
    assert (at().number, numbers("p"), numbers("other"), numbers("old")) == (1, [], [1], [1])


def test_a_requirement_is_added_before_the_move_that_it_judges(apply, repo, worker, monkeypatch):
    def model(source, most):
        required = {"requirements": [{"dataset": "holdout", "metric": "mae", "max": most}]}
        return one(source, required) | {"datasets": HOLDOUT}

    def judge(_seconds):
        aliases.finish_evaluation(AliasMove.objects.get(status="evaluating"), "mae is too high")

    (repo / "holdout.csv").write_text("x,y\n1,2\n")
    apply(m=one())
    monkeypatch.setattr("registry.releases.aliases.time.sleep", judge)
    assert "mae is too high" in apply(m=model("x3.onnx", 0.5), status=1).stderr
    assert at().number == 1
    assert apply(m=model("x2.onnx", 0.5)).stdout == NOTHING
    assert "at most 0.5, is not in the file" in apply(m=model("x2.onnx", 0.7)).stderr
    apply("--prune")
    assert [row.terms.max for row in Requirement.objects.all()] == [0.7]
    (repo / "holdout.csv").write_text("x,y\n1,3\n")
    assert "with other rows" in apply(status=1).stderr


def test_nothing_is_deleted_unless_asked(apply):
    versions = {"a": "x2.onnx", "b": "x3.onnx", "c": "x4.onnx"}
    full = {"versions": versions, "aliases": {"live": "a", "old": "b"}, "tags": {"k": "v"}}
    apply(m=full, step=one(), p=one("p.yaml"))
    assert apply(m=one()).stdout == NOTHING
    apply("--prune-versions")
    assert numbers() == [1, 2]
    apply("--prune", "--prune-versions")
    assert (numbers(), Alias.objects.filter(name="old").exists()) == ([1], False)
    assert [row.tags for row in RegisteredModel.objects.all()] == [{}, {}, {}]
    # The pipeline p needs m, which comes before it.
    apply("--prune-models", step=one())
    assert [row.name for row in RegisteredModel.objects.all()] == ["step"]


def test_what_is_protected_or_in_use_is_not_planned_for_deletion(apply, repo, worker):
    def calling(name, step):
        steps = f"steps: [{{name: s, model: {step}}}], output: {{steps: [s]}}"
        (repo / f"{name}.yaml").write_text(f"spec: {{{steps}}}")
        return one(f"{name}.yaml")

    versions = {label: {"source": "x2.onnx", "tags": {"is": label}} for label in "abcdef"}
    named = {"live": "a", "held": {"version": "b", "protected": True}, "step": "c", "old": "f"}
    guarded = one(live={"protected": True})
    apply(m={"versions": versions, "aliases": named, "other_names": ["org/m"]}, base=one())
    apply(
        inner=calling("inner", "m@4"),
        guarded=calling("guarded", "inner") | {"aliases": guarded["aliases"]},
    )
    challengers.request_challenger("m", "live", "canary", "ann", version=5, percent=10)
    worker.work()
    flags = ("--prune", "--prune-versions", "--prune-models")
    result = apply(*flags, m=one(), p=calling("p", "m@step"), q=calling("q", "base"))
    assert re.findall(r"^- (\S+):", result.stdout, re.MULTILINE) == ["m@old", "m@6"]
    assert "m@4 is not in the file, but stays for the pipeline inner@1" in result.stderr
    assert apply(*flags).stdout == NOTHING


def test_only_the_models_of_the_files_teams_are_pruned(apply):
    create_team("fraud"), create_team("ads")
    teams = {"m": "fraud", "old": "fraud", "ad": "ads", "common": ""}
    apply(**{name: {"team": team} for name, team in teams.items()})
    assert "models.new.team: --prune-models" in apply("--prune-models", new={}, status=1).stderr
    apply("--prune-models", m={"shared_with": ["fraud"]})
    assert sorted(row.name for row in RegisteredModel.objects.all()) == ["ad", "common", "m"]
    assert apply("--prune-models").stdout == NOTHING


def test_anchors_can_be_kept_under_keys_of_their_own(run, repo):
    text = """
    x-small: &small {source: x2.onnx, config: {batching: {max_items: 2}}}
    models:
      no: {versions: {a: {<<: *small, source: x3.onnx, tags: {on: 010}}}}
    """
    run("apply", write_files(repo, {"batchline.yaml": text}))
    row = at("no")
    assert (row.artifact.paths, row.config.batching.max_items) == (["x3.onnx"], 2)
    assert row.tags == {"on": "010"}


def test_code_needs_trust_in_the_file_and_on_the_command_line(apply, repo):
    python_model(repo / "code")
    assert "add `trust_code: true`" in apply("--trust-code", m=one("code"), status=1).stderr
    assert "apply with --trust-code" in apply(m=one("code", trust_code=True), status=1).stderr
    assert not RegisteredModel.objects.exists()
    apply("--trust-code", m=one("code", trust_code=True), plain=one())
    assert (at().trusted, at("plain").trusted) == (True, False)
    assert apply().stdout == NOTHING


def test_a_pipeline_waits_for_its_steps_approval(apply):
    apply(m=one(live={"protected": True}))
    result = apply(p=one("p.yaml"), m=one("x3.onnx"), status=3)
    assert "apply again once m@live has moved" in result.stderr
    assert numbers("p") == []


def test_a_pinned_pipeline_follows_its_steps_only_by_a_new_version_and_approval(apply, worker):
    pinned = one("p.yaml", {"protected": True, "pins_steps": True})
    apply(p=pinned, m=one())
    assert apply().stdout == NOTHING
    apply(p=pinned, m=one("x3.onnx"), status=3)
    assert steps("p") == {"s": "m@1"}
    approvals.approve(AliasMove.objects.get(status="awaiting"), "bob")
    worker.work()
    assert (steps("p"), apply().stdout) == ({"s": "m@2"}, NOTHING)


def test_a_pipeline_and_its_step_join_a_team_together(apply):
    apply(m=one(), p=one("p.yaml"))
    models = {
        "m": one() | {"team": "fraud", "shared_with": ["ads"]},
        "p": one("p.yaml") | {"team": "fraud"},
    }
    assert "models.m.team: no team 'fraud'" in apply(**models, status=1).stderr
    create_team("fraud"), create_team("ads")
    apply(**models, n=one() | {"team": "ads", "shared_with": ["fraud"]})
    rows = RegisteredModel.objects.all()
    owners = {
        row.name: [row.team.name, *(team.name for team in row.shared_with.all())] for row in rows
    }
    assert owners == {"m": ["fraud", "ads"], "n": ["ads", "fraud"], "p": ["fraud"]}
    assert apply().stdout == NOTHING


def test_json_gives_each_change_with_its_outcome(apply):
    changes = json.loads(apply("--json", m=one()).stdout)
    assert [(c["subject"], c["outcome"], c["message"]) for c in changes] == [
        ("m", "done", ""),
        ("m", "done", "it is m@1"),
        ("m@live", "done", ""),
    ]
    assert json.loads(apply("--json", "--dry-run").stdout) == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{version: {}}", "models.m: unknown key `version`; did you mean `versions`?"),
        ("{versions: {1: x2.onnx}}", "models.m.versions.1: expected a label such as v1"),
        ("{versions: {a: x9.onnx}}", "x9.onnx: no such file or folder"),
        ("{versions: {a: {source: x2.onnx, digest: 'sha256:0'}}}", "a.digest: expected sha256:0,"),
        ("{versions: {a: {source: x2.onnx, config: {pol: a}}}}", "a.config: unknown key `pol`"),
        ("{versions: {a: {source: x2.onnx, config: no.yaml}}}", "no.yaml: cannot be read"),
        ("{versions: {a: {source: x2.onnx, steps: {m@1: a}}}}", "a.steps: no step calls m@1"),
        ("{versions: {a: p.yaml}, aliases: {live: a}}", "a: its steps lead back to it"),
        ("{versions: {a: x2.onnx}, aliases: {live: b}}", "live: no version has the label 'b'"),
        ("{aliases: {live: 7}}", "models.m.aliases.live: m has no version 7"),
        ("{aliases: {live: {protected: yes}}}", "models.m.aliases.live.protected: expected"),
        ("{versions: {a: x2.onnx, a: x3.onnx}}", "line 3: not valid YAML or JSON: the key a is"),
        ("{versions: {a: lost.yaml}}", "a: it calls lost@live, which does not exist"),
        ("{other_names: [my model]}", "models.m.other_names: 'my model' is not valid"),
        ("{shared_with: [ads]}", "models.m.shared_with: it has no team"),
        ("{tags: {release: 1.10}}", "models.m.tags"),
        ("{aliases: {a: {requirements: [{dataset: d, metric: f1, min: 90}]}}}", "write 90% as 0.9"),
        ("{aliases: {a: {requirements: [{dataset: d, metric: f1, min: 1}]}}}", "no data set 'd'"),
        ("{datasets: {d: {file: d.csv, label: y}}}", "the installation lacks the data set"),
    ],
)
def test_a_mistake_is_named_before_anything_changes(run, repo, model, message):
    text = f"models:\n  fine: {{versions: {{a: x2.onnx}}}}\n  m: {model}"
    manifest = "spec: {steps: [{name: lost}], output: {steps: [lost]}}"
    write_files(repo, {"batchline.yaml": text, "lost.yaml": manifest})
    assert message in run("apply", repo, status=1).stderr
    assert not RegisteredModel.objects.exists()


@pytest.mark.parametrize("text", ["", "models:", "models: {}", "[]"])
def test_an_empty_file_cannot_delete_every_model(apply, run, repo, text):
    apply(m=one())
    (repo / "batchline.yaml").write_text(text)
    assert "at least one model" in run("apply", repo, "--prune-models", status=1).stderr


def test_the_server_refuses_files_that_lack_the_digest_that_was_sent(api, repo, store):
    with (repo / "x2.onnx").open("rb") as file:
        reply = api.upload("m", file=[file], digest="sha256:0")
    assert reply.status_code == 400
    assert (numbers(), list(store.rglob("*.onnx"))) == ([], [])


@pytest.mark.parametrize("page", ["howto/config-in-git.md", "reference/spec.md"])
def test_the_docs_specs_are_valid(page, tmp_path):
    [text] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    [model] = read_spec(write_files(tmp_path, {"batchline.yaml": text})).models.values()
    assert model.aliases["live"].version in model.versions
