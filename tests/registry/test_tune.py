"""`batchline tune`, on real models in this process and through a real server."""

import json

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
            return sum(10 + len(batch) for batch in batches()) / 1000

    def make(then="", **fields):
        body = f"print(x.tolist(), file=open({str(log)!r}, 'a'), flush=True)\nprint('noise')\n"
        folder = python_model(tmp_path / "coded", f"{body}{then}\nreturn {{'y': x}}")
        given = parse_config(config("FP32", [2], runtime="python", **fields))
        publish.create_version("m", folder, given, trust_code=True)
        worker.work()
        return batches

    monkeypatch.setattr(timing, "time", Clock)
    return make


def test_proposes_the_largest_batch_whose_two_runs_fit_the_p99(cli, coded):
    batches = coded(examples=EXAMPLES, batching={"max_items": 4, "max_delay_ms": 5})
    report = json.loads(cli("tune", "m", "--p99", 60, "--json", *QUICK))
    # One batch of 64 takes longer than the whole p99, so larger ones are not tried.
    assert [point["max_items"] for point in report["points"]] == [1, 2, 4, 8, 16, 32, 64]
    assert report["chosen"]["item_p99_ms"] == pytest.approx(2 * 26)
    assert report["chosen"]["items_per_second"] == pytest.approx(16 / 0.026)
    assert report["proposal"] == {"batching": {"max_items": 16, "max_delay_ms": 0}}
    assert (report["inputs"], report["applied_to"]) == ("its examples (2)", None)
    assert batches()[-1] == [[1, 2], [3, 4]] * 32
    assert [[3, 4]] in batches()
    assert find_version(Ref("m", 1)).config.batching.max_items == 4


def test_applies_the_batching_to_the_same_version_and_says_that_inputs_were_seeded(cli, coded):
    coded(batching={"max_delay_ms": 5, "timeout_ms": 1234})
    printed = cli("tune", "m@1", "--p99", 40, "--apply", *QUICK)
    assert "a dummy input (x [2]), since it has no examples" in printed
    assert "Applied to m@1." in printed
    batching = find_version(Ref("m", 1)).config.batching
    assert (batching.max_items, batching.max_delay_ms, batching.timeout_ms) == (8, 0, 1234)


def test_a_p99_that_nothing_meets_fails_and_changes_nothing(coded):
    coded()
    result = CliRunner().invoke(main, ["tune", "m", "--p99=15", "--apply", "--json", "--seconds=0"])
    assert (result.exit_code, json.loads(result.stdout)["proposal"]) == (1, None)
    assert "nothing meets a p99 of 15 ms; the least is 22.0 ms" in result.stderr
    assert find_version(Ref("m", 1)).config.batching.max_items == 64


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
    version = stack.http.get("/api/v1/models/tuned/versions/1", headers=stack.manage_headers).json()
    assert report["proposal"]["batching"].items() <= version["config"]["batching"].items()
