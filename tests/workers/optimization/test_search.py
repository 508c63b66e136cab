"""A whole attempt in this process, with real models' processes and a made-up converter."""

import subprocess

import pytest

from batchline.core.config.version_config import parse_config
from registry.artifacts.version_files import local_folder
from registry.models import Artifact, Optimization
from registry.versions import optimizations, publish
from registry.versions.uploads import scratch
from tests.support import models
from tests.support.inspected import loaded
from tests.workers.optimization import converter
from workers.memory.eviction import Memory
from workers.optimization import search, supervisor, timing
from workers.optimization.interface import ConverterKind

EXAMPLES = [{"inputs": {"x": 1}, "outputs": {"y": 2}, "tolerance": 0}]


@pytest.fixture
def original(db, settings, tmp_path, monkeypatch, redis_url):
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": str(tmp_path / "store")}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    monkeypatch.setattr("django.db.transaction.on_commit", lambda function: function())
    monkeypatch.setitem(search.CONVERTERS, "python", ConverterKind(converter.__name__))
    monkeypatch.setattr(timing, "_WINS", {3: 2})
    config = models.config("FP64", examples=EXAMPLES, batching={"max_items": 8})
    folder = models.python_model(tmp_path / "source", converter.ORIGINAL)
    row = publish.create_version("m", folder, parse_config(config), trust_code=True)
    found = loaded(folder, config)
    publish.mark_ready(row, found.config, found.inspection)
    row.refresh_from_db()
    return row


def ask(original, tmp_path, cells, allow_loss=False, may_trust_code=True):
    (data := tmp_path / "rows.csv").write_text("\n".join(map(str, ["x", *cells])))
    return optimizations.request_optimization(
        original, data, allow_loss=allow_loss, may_trust_code=may_trust_code, created_by="ann"
    )


def run(row, tmp_path, monkeypatch, only=None):
    if only:
        write = search.Conversion.__init__

        def offer_fewer(self, *arguments):
            write(self, *arguments)
            self.lossy = {name: self.lossy[name] for name in only}

        monkeypatch.setattr(search.Conversion, "__init__", offer_fewer)
    (folder := tmp_path / "scratch").mkdir()
    attempt = optimizations.attempt_of(row.pk, optimizations.begin_attempt(row))
    search.optimize(attempt, "cpu", folder)
    row.refresh_from_db()
    assert (row.status, row.data) == ("done", None)
    return {candidate.name: candidate for candidate in row.report.candidates}


def test_the_exact_candidate_becomes_a_version_and_no_value_is_reported(
    original, tmp_path, monkeypatch
):
    row = ask(original, tmp_path, [7654321, 13, "secret", *range(20, 30)])
    found = run(row, tmp_path, monkeypatch)

    assert {name: (each.verdict, each.reason.split(" in ")[0]) for name, each in found.items()} == {
        "m@1": ("original", ""),
        "unfit": ("skipped", "it has no trees"),
        "quoting": ("skipped", "the converter raised KeyError"),
        "crashing": ("skipped", "the converter exited with status 3"),
        "off": (
            "rejected",
            "it changes outputs beyond rounding: 1 of the made-up rows. "
            "Only --allow-loss accepts that",
        ),
        "off-rounded": ("skipped", "it needs --allow-loss"),
        "exact": ("chosen", ""),
        "rounded": ("skipped", "it needs --allow-loss"),
    }
    assert found["m@1"].latency_ms >= 10
    assert found["exact"].difference.items == 12
    assert found["exact"].memory_bytes > 0
    assert row.report.notes == [
        "These rows of the data do not fit the signature: 3 (x).",
        "The original fails on these rows of the data: 2.",
    ]
    assert "7654321" not in row.report_json
    assert "secret" not in row.report_json

    made = row.version
    assert (str(made), made.parent, made.created_by, made.trusted) == ("m@2", "m@1", "ann", True)
    assert (made.config, made.tags) == (original.config, {"optimized": "exact"})
    assert "x + x" in (local_folder(made.artifact) / "model.py").read_text()
    assert Artifact.objects.count() == 2
    assert original.model.aliases.get().version == original


def test_with_loss_allowed_the_loss_is_reported_and_examples_give_way(
    original, tmp_path, monkeypatch
):
    row = ask(original, tmp_path, range(20, 60), allow_loss=True)
    tried = run(row, tmp_path, monkeypatch, only=["off", "off-rounded", "rounded"])
    assert tried["off"].reason.startswith("it is wrong, and not just less precise, on 1 of")
    assert tried["off-rounded"].reason == "it is made from off, which is wrong"
    found = tried["rounded"]
    assert (found.verdict, found.exact, found.difference.changed) == ("chosen", False, 41)
    assert found.difference.largest == pytest.approx(0.059)
    assert row.version.tags == {"optimized": "lossy"}
    assert [(e.inputs, e.outputs) for e in row.version.config.examples] == [({"x": 1}, {})]


def test_repeated_rows_are_no_evidence_and_code_needs_trust(original, tmp_path, monkeypatch):
    row = ask(original, tmp_path, [5] * 100, allow_loss=True, may_trust_code=False)
    found = run(row, tmp_path, monkeypatch, only=["exact", "rounded"])
    assert "takes 32 different real rows, and there are 2" in found["rounded"].reason
    assert "only by one who may trust code" in found["exact"].reason
    assert row.version is None
    assert row.report.summary.startswith("Nothing is faster than m@1")
    assert Artifact.objects.count() == original.model.versions.count() == 1


@pytest.mark.parametrize(
    ("seconds", "fits", "reason"),
    [(0, True, "BATCHLINE_OPTIMIZE_TIMEOUT_SECONDS"), (60, False, "memory budget")],
)
def test_an_attempt_fails_at_its_limits(original, tmp_path, settings, seconds, fits, reason):
    settings.BATCHLINE_OPTIMIZE_TIMEOUT_SECONDS = seconds
    row = ask(original, tmp_path, [1])
    supervisor.supervise(row, "cpu", lambda held: isinstance(held, Memory) and fits, lambda: True)
    row.refresh_from_db()
    assert (row.status, row.data, Artifact.objects.count()) == ("failed", None, 1)
    assert reason in row.error
    assert not list(scratch().iterdir())


def test_a_process_that_has_ended_its_row_may_still_delete_the_data(
    original, tmp_path, monkeypatch
):
    row, start, tidied = ask(original, tmp_path, [1]), subprocess.Popen, tmp_path / "tidied"

    def slow_to_tidy(_, **options):
        Optimization.objects.update(status="done")
        return start(["sh", "-c", 'sleep 0.2; touch "$0"', tidied], **options)

    monkeypatch.setattr(subprocess, "Popen", slow_to_tidy)
    supervisor.supervise(row, "cpu", lambda _: True, lambda: True)
    assert tidied.exists()


def test_it_outlasts_two_stopped_workers_and_fails_after_a_third(original, tmp_path):
    ask(original, tmp_path, [1])
    (scratch() / "optimization-of-a-power-cut").mkdir()
    for _ in range(4):
        [row] = optimizations.waiting_for("default")
        supervisor.supervise(row, "cpu", lambda _: True, lambda: False)
    row = Optimization.objects.get()
    assert (row.status, row.attempts, row.data) == ("failed", 3, None)
    assert not list(scratch().iterdir())
