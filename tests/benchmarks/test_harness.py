"""A benchmark must refuse to give a figure for wrong answers, or to call a miss a success."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import click
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import BenchmarkFailed, speed_chart, standings, summary, workloads, wrk
from benchmarks.embeddings.callers import timed
from benchmarks.markdown import rewrite
from benchmarks.penguins import wires as penguin_wires
from benchmarks.report import Report, Target, benchmark, with_steal
from benchmarks.rounds import Result, Round
from benchmarks.servers import Route
from benchmarks.tunings import Tuning
from benchmarks.wires import NATIVE
from benchmarks.workloads import Prepared

needs_wrk = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")


def results(*ys):
    return {"results": [{"outputs": {"y": y}} for y in ys]}


def right(x):
    return 200, results([x, 1])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        [x] = request["items"][0]["inputs"]["x"]
        self.server.seen.append((self.path, x))
        status, body = self.server.reply(x)
        if status is None:
            self.close_connection = True
            return
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.seen, server.reply = [], right
        server.route = Route("row", f"http://127.0.0.1:{server.server_port}/", NATIVE)
        yield server
        server.shutdown()


@pytest.fixture
def each(tmp_path):
    requests = [np.array([[x]], np.float32) for x in range(4)]
    answers = [np.array([[x, 1]], np.float32) for x in range(4)]
    return Prepared("tiny", workloads.load("tiny"), tmp_path / "model.onnx", requests, answers)


@pytest.mark.parametrize(
    "wrong",
    [lambda x: results([3 - x, 1]), lambda x: results([x, 1], [x, 1]), lambda x: results()],
    ids=["a neighbour's", "doubled", "none"],
)
def test_wrong_answer_fails_the_check(server, each, wrong):
    wrk.check(server.route, each)
    server.reply = lambda x: (200, wrong(x))
    with pytest.raises(BenchmarkFailed, match="wrong answer"):
        wrk.check(server.route, each)


@needs_wrk
def test_load_sends_differing_requests_and_counts_the_late_replies(server, each):
    server.reply = lambda x: time.sleep(0.3) or right(x)
    load = wrk.drive(server.route, each, 4, 0.1, paths=["/a", "/b"])
    assert sorted(server.seen) == [("/a", 0), ("/a", 2), ("/b", 1), ("/b", 3)]
    assert load.requests == 4
    assert load.seconds >= 0.3


@needs_wrk
@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (302, results([0, 1]), r"[1-9]\d* failed replies"),
        (200, {"results": [{"error": {}}]}, r"[1-9]\d* failed replies"),
        (200, results([7, 1]), "wrong answer"),
        (None, None, r"[1-9]\d* socket errors"),
    ],
)
def test_any_error_under_load_fails_the_run(server, each, status, body, message):
    server.reply = lambda x: (status, body) if len(server.seen) == 1 else right(x)
    with pytest.raises(BenchmarkFailed, match=message):
        wrk.drive(server.route, each, 1, 0.1)


def test_a_penguins_label_that_disagrees_with_its_probabilities_is_refused():
    def reply(label):
        outputs = {"label": label, "probabilities": [0.1, 0.2, 0.7]}
        return json.dumps({"results": [{"outputs": outputs}]}).encode()

    assert penguin_wires.NATIVE.decode(reply("Gentoo")).tolist() == [[0.1, 0.2, 0.7]]
    with pytest.raises(ValueError, match="not the likeliest"):
        penguin_wires.NATIVE.decode(reply("Adelie"))


def test_embeddings_report_their_cosine_and_fail_if_they_are_crossed():
    expected = np.eye(2)
    near = timed("a side", lambda: np.array([[2, 0], [0.28, 0.96]]), expected)
    assert near.mean_cosine == pytest.approx(0.98)
    for wrong in (expected[::-1], np.full((2, 2), np.nan)):
        with pytest.raises(BenchmarkFailed, match="a side gave a wrong vector"):
            timed("a side", wrong.copy, expected)


def measured(row, connections, figure, batch=None):
    one = Round(items_per_second=figure, p50_ms=figure, p99_ms=9, cpu_us=9)
    return Result(row, "tiny", connections, Tuning(batch), rounds=[one])


def test_targets_divide_by_the_other_rows_best_figure():
    columns = standings.ranked(
        [
            *(measured(row, 64, rate) for row, rate in [("kserve", 200), ("triton", 400)]),
            *(measured(row, 64, rate) for row, rate in [("v2", 1000), ("mosec", 2000)]),
            *(measured(row, 64, rate) for row, rate in [("v2-canary", 900), ("v2-traced", 800)]),
            measured("bare", 64, 9000),
            measured("v2", 1, 1.0),
            measured("mlserver", 1, 4.0, batch=32),
            measured("mlserver", 1, 0.5, batch=1),
            measured("triton", 1, 2.0, batch=32),
        ]
    )
    assert [(t.measured, t.met, t.required) for t in standings.targets(columns)] == [
        (0.5, False, True),
        (0.5, False, False),
        (0.9, True, True),
        (0.9, False, False),
        (0.8, False, True),
        (0.8, False, False),
        (2.0, False, True),
        (2.0, False, False),
    ]
    assert "| MLServer 1.7.1 |  | 0.500 |" in standings.summary(columns)
    bars = ElementTree.fromstring(speed_chart.draw(columns)).findall(".//{*}g/{*}g/{*}rect")
    assert [float(bar.get("width")) for bar in bars] == [190, 95, 38, 19, 47.5, 95, 190]


@pytest.mark.parametrize(("ratio", "verdict", "status"), [(3, "| met", 0), (2.9, "**missed", 1)])
def test_missed_target_is_shown_and_fails_the_command(ratio, verdict, status, monkeypatch):
    monkeypatch.setattr("os.environ", {})

    @benchmark("example")
    @click.option("--ratio", type=float)
    def command(ratio):
        return Report([], [Target("a ratio", ratio, "at least", 3)])

    result = CliRunner().invoke(command, ["--ratio", ratio])
    assert (verdict in result.output, result.exit_code) == (True, status)


def test_a_report_says_when_the_host_withheld_the_cores():
    assert str(with_steal(Report(["figures"]), busy=99, stolen=1)) == "figures"
    assert "withheld 25% of" in str(with_steal(Report(["figures"]), busy=30, stolen=10))


def test_rewriting_a_page_changes_only_that_report(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- speed -->\nold\n<!-- /speed -->\n<!-- soak -->\nb\n<!-- /soak -->\n")
    before = page.read_text()
    rewrite(page, "speed", r"new \1")
    assert page.read_text() == before.replace("old", r"new \1")
    with pytest.raises(BenchmarkFailed, match="<!-- chaos -->"):
        rewrite(page, "chaos", "text")


def test_the_docs_get_each_figure_once_and_no_verdict():
    targets = [Target("ours ÷ theirs", 0.5, "at least", bound) for bound in (1, 2)]
    lines = Report(["figures"], targets).for_docs().splitlines()
    assert lines == [
        "figures",
        "",
        "| measure | figure |",
        "|---|---|",
        "| ours ÷ theirs | 0.500 |",
    ]


def test_the_summary_its_charts_and_the_readme_show_the_full_tables_figures(tmp_path):
    page, readme = (Path(shutil.copy(p, tmp_path)) for p in (summary.SUMMARY_PAGE, summary.README))
    summary.write(page, tmp_path, readme)
    assert page.read_text() == summary.SUMMARY_PAGE.read_text()
    assert readme.read_text() == summary.README.read_text()
    charts = {chart.name: chart.read_text() for chart in tmp_path.glob("*.svg")}
    assert charts
    assert charts == {name: (summary.CHARTS / name).read_text() for name in charts}
