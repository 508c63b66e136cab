"""`batchline tune`, on real models in this process and through a real server."""

import json
import re
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from batchline.cli import main
from batchline.client import timing
from batchline.core.config.version_config import parse_config
from batchline.core.names import Ref
from registry.versions import publish
from registry.versions.resolve import find_version
from tests.registry.frontends import Refused
from tests.support.models import config, python_model, scale_onnx

QUICK = ("--seconds", 0, "--device", "cpu")
EXAMPLES = [{"inputs": {"x": [1, 2]}}, {"inputs": {"x": [3, 4]}}]


@pytest.fixture
def coded(tmp_path, worker, monkeypatch):
    """Registers `m`, whose calls take 10 ms and 1 ms an item, on a clock that only it moves."""
    log = tmp_path / "calls"
    log.touch()

    def batches():
        return [json.loads(line) for line in log.read_text().splitlines()]

    class Clock:
        @staticmethod
        def perf_counter():
            # A line has a bracket of its own, and one for each item.
            text = log.read_text()
            return (9 * text.count("\n") + text.count("[")) / 1000

        @staticmethod
        def sleep(seconds):
            pass

    def make(then="", **fields):
        body = f"print(x.tolist(), file=open({str(log)!r}, 'a'), flush=True)\nprint('noise')\n"
        folder = python_model(tmp_path / "coded", f"{body}{then}\nreturn {{'y': x}}")
        given = parse_config(config("FP32", [2], runtime="python", **fields))
        publish.create_version("m", folder, given, trust_code=True)
        worker.work()
        return batches

    monkeypatch.setattr(timing, "time", Clock)
    return make


def test_proposes_the_largest_batch_that_fits_the_p99_after_running_it_under_load(cli, coded):
    batches = coded(examples=EXAMPLES, batching={"max_items": 4, "max_delay_ms": 5})
    report = json.loads(cli("tune", "m", "--p99", 60, "--json", *QUICK))
    # One batch of 64 takes longer than the whole p99, so larger ones are not tried.
    assert [point["max_items"] for point in report["points"]] == [1, 2, 4, 8, 16, 32, 64]
    assert [point for point in report["points"] if point["load_items"]] == [report["chosen"]]
    assert report["chosen"]["load_per_second"] == pytest.approx(0.8 * 16 / 0.026)
    # After the timed sizes and a warm-up, the model itself got the load, in batches of many sizes.
    loaded = [len(batch) for batch in batches()]
    loaded = loaded[loaded.index(64) + 7 :]
    assert sum(loaded) == report["chosen"]["load_items"]
    assert 8 < max(loaded) <= 16
    assert len(set(loaded)) > 5
    assert 26 < report["chosen"]["item_p99_ms"] <= 60
    assert report["chosen"]["items_per_second"] == pytest.approx(16 / 0.026)
    assert report["proposal"] == {"batching": {"max_items": 16, "max_delay_ms": 0}}
    assert (report["inputs"], report["applied_to"]) == ("its examples (2)", None)
    assert [[1, 2], [3, 4]] * 32 in batches()
    assert [[3, 4]] in batches()
    assert find_version(Ref("m", 1)).config.batching.max_items == 4


def test_applies_the_batching_to_the_same_version_and_says_that_inputs_were_seeded(cli, coded):
    coded(batching={"max_delay_ms": 5, "timeout_ms": 1234})
    printed = cli("tune", "m@1", "--p99", 40, "--apply", *QUICK)
    assert "a dummy input (x [2]), since it has no examples" in printed
    assert "Applied to m@1." in printed
    assert re.search(r"had a p99 of [23]\d\.\d\d ms over 200 items", printed)
    batching = find_version(Ref("m", 1)).config.batching
    assert (batching.max_items, batching.max_delay_ms, batching.timeout_ms) == (8, 0, 1234)


def test_a_p99_that_nothing_meets_fails_and_changes_nothing(coded):
    coded()
    result = CliRunner().invoke(main, ["tune", "m", "--p99=10", "--apply", "--json", "--seconds=0"])
    assert (result.exit_code, json.loads(result.stdout)["proposal"]) == (1, None)
    assert "nothing meets a p99 of 10 ms; the least measured is" in result.stderr
    assert find_version(Ref("m", 1)).config.batching.max_items == 64


class Timed:
    """A subject, and the clock on which its nth batch of a size takes `cost(n, size)` seconds."""

    name, most_items, threads, inputs, where = "m@1", 64, None, "", ""

    def __init__(self, monkeypatch, cost):
        self.cost, self.now, self.calls, self.applied = cost, 0, 0, []
        clock = SimpleNamespace(perf_counter=lambda: self.now, sleep=lambda _: None)
        monkeypatch.setattr(timing, "time", clock)

    def thread_counts(self):
        return [None]

    def load(self, threads):
        return lambda size: lambda: self.run(size)

    def run(self, size):
        self.calls += 1
        self.now += self.cost(self.calls, size)

    def apply(self, changes):
        self.applied.append(changes)

    def tune(self, p99_ms, sizes, seconds=0):
        return timing.tune_subject(self, p99_ms, sizes, (), seconds, True, lambda _: None)


def test_the_measured_p99_is_that_of_queueing_theory(monkeypatch):
    # By Erlang's formula for M/D/1 at half load, 1% of the items wait over 3.34 service times.
    subject = Timed(monkeypatch, lambda n, size: 0.01)
    point = timing.Point(None, 1, 5, 100, 10, 10, 20)
    measured = timing.under_load(subject.load(None), point, rate=50, seconds=400)
    assert measured.item_p99_ms == pytest.approx(43.4, rel=0.1)


def test_the_load_is_lowered_until_the_p99_is_met(monkeypatch):
    chosen = Timed(monkeypatch, lambda n, size: 0.01).tune(30, [1], seconds=20)["chosen"]
    assert chosen["load_per_second"] == pytest.approx(20)
    assert 20 < chosen["item_p99_ms"] <= 30


def test_pauses_that_the_estimate_missed_prevent_a_proposal(monkeypatch):
    subject = Timed(monkeypatch, lambda n, size: 0.01 if n % 30 else 0.5)
    report = subject.tune(50, [1, 2])
    assert [point["batch_p99_ms"] for point in report["points"]] == pytest.approx([10, 10])
    assert all(point["item_p99_ms"] >= 499 for point in report["points"])
    assert (report["proposal"], subject.applied) == (None, [])


def test_an_interrupted_load_applies_nothing(monkeypatch):
    def cost(n, size):
        if n == 20:
            raise KeyboardInterrupt
        return 0.01

    subject = Timed(monkeypatch, cost)
    with pytest.raises(KeyboardInterrupt):
        subject.tune(50, [4])
    assert subject.applied == []


@pytest.mark.parametrize(
    ("then", "examples", "arguments", "message"),
    [
        ("raise ValueError('no')", [], ["m"], "refuses dummy inputs; add examples"),
        ("raise ValueError('no')", EXAMPLES, ["m"], "a batch of 1 failed.*no"),
        ("", [], ["m", "--threads", "2"], "--threads: the threads of m@1 cannot be set"),
        ("", [], ["m", "--batch-sizes", "8,0"], "0 is not in the range"),
        ("", [], ["m", "--batch-sizes", ""], "not a valid integer"),
        ("", [], ["m@2"], "m has no version 2"),
    ],
)
def test_refusals(cli, coded, then, examples, arguments, message):
    coded(then, examples=examples)
    with pytest.raises(Refused, match=message):
        cli("tune", *arguments, *QUICK)


def test_other_threads_make_a_new_version_with_the_other_options_kept(cli, ready):
    ready(runtime="onnx", runtime_options={"threads": 2, "optimization": "basic"})
    options = ["--threads", 1, "--batch-sizes", 4, "--p99", 60_000, "--apply"]
    assert "batchline alias set m live 2" in cli("tune", "m", *options, *QUICK)
    new, live = find_version(Ref("m", 2)).config, find_version(Ref("m", "live"))
    assert new.runtime_options == {"threads": 1, "optimization": "basic"}
    assert (new.batching.max_items, live.number, live.config.batching.max_items) == (4, 1, 64)


def test_a_tie_keeps_the_present_threads_and_then_takes_the_least_latency():
    def point(threads, size, rate):
        return timing.Point(threads, size, 5, rate, size, size, 2 * size)

    points = [point(1, 8, 100), point(2, 8, 97), point(2, 16, 99), point(2, 64, 500)]
    assert timing.choose(points, 40, threads=2) == points[1]
    assert timing.choose([*points, point(1, 16, 110)], 40, threads=2).threads == 1


def test_a_remote_version_is_timed_through_its_server(stack, tmp_path):
    scale_onnx(tmp_path / "remote", shape=[2])
    given = {"examples": EXAMPLES, "batching": {"max_items": 6, "max_delay_ms": 1}}
    stack.register("tuned", tmp_path / "remote" / "model.onnx", given)
    env = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    arguments = ["tune", "tuned", "--p99=60000", "--seconds=0", "--apply", "--json"]
    report = json.loads(CliRunner().invoke(main, arguments, env=env).stdout)
    assert [point["max_items"] for point in report["points"]] == [1, 2, 4, 6]
    assert report["where"].startswith("through the server")
    assert report["chosen"]["load_items"] == 200
    version = stack.http.get("/api/v1/models/tuned/versions/1", headers=stack.manage_headers).json()
    assert report["proposal"]["batching"].items() <= version["config"]["batching"].items()
