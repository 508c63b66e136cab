"""A benchmark must refuse to give a figure for wrong answers, or to call a miss a success."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import click
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import BenchmarkFailed, wrk
from benchmarks.report import Report, Target, benchmark, rewrite
from benchmarks.servers import Route
from benchmarks.wires import NATIVE

INPUTS = {"x": np.zeros((1, 2), np.float32)}
EXPECTED = {"y": np.array([[0.25, 0.75]], np.float32)}
RIGHT = {"errors": 0, "results": [{"outputs": {"y": [0.25, 0.75]}}]}
needs_wrk = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not installed")


class Fixed(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status, body = self.server.reply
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
def answering():
    with ThreadingHTTPServer(("127.0.0.1", 0), Fixed) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def route(status, body):
            server.reply = status, body
            return Route("row", "tiny", f"http://127.0.0.1:{server.server_port}/", NATIVE)

        yield route
        server.shutdown()


@pytest.mark.parametrize("results", [[{"outputs": {"y": [0.75, 0.25]}}], RIGHT["results"] * 2, []])
def test_wrong_answer_fails_the_check(answering, results):
    wrk.check(answering(200, RIGHT), INPUTS, EXPECTED)
    with pytest.raises(BenchmarkFailed, match="wrong answer"):
        wrk.check(answering(200, {"results": results}), INPUTS, EXPECTED)


@needs_wrk
def test_load_is_measured(answering):
    assert wrk.drive(answering(200, RIGHT), INPUTS, 1, 1).per_second > 0


@needs_wrk
@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (302, RIGHT, r"[1-9]\d* failed replies"),
        (200, {"results": [{"error": {}}]}, r"[1-9]\d* failed replies"),
        (None, None, r"[1-9]\d* socket errors"),
    ],
)
def test_any_error_under_load_fails_the_run(answering, status, body, message):
    with pytest.raises(BenchmarkFailed, match=message):
        wrk.drive(answering(status, body), INPUTS, 1, 1)


@pytest.mark.parametrize(("ratio", "verdict", "status"), [(3, "| met", 0), (2.9, "**missed", 1)])
def test_missed_target_is_shown_and_fails_the_command(ratio, verdict, status, monkeypatch):
    monkeypatch.setattr("os.environ", {})

    @benchmark("example")
    @click.option("--ratio", type=float)
    def command(ratio):
        return Report([], [Target("a ratio", ratio, "at least", 3)])

    result = CliRunner().invoke(command, ["--ratio", ratio])
    assert (verdict in result.output, result.exit_code) == (True, status)


def test_rewriting_a_page_changes_only_that_report(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- speed -->\nold\n<!-- /speed -->\n<!-- soak -->\nb\n<!-- /soak -->\n")
    before = page.read_text()
    rewrite(page, "speed", r"new \1")
    assert page.read_text() == before.replace("old", r"new \1")
    with pytest.raises(BenchmarkFailed, match="<!-- chaos -->"):
        rewrite(page, "chaos", "text")
