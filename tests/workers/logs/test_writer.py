import logging
import multiprocessing
import subprocess
import sys
import time
import uuid

import pytest
import redis

from batchline.logs import TextFormatter
from batchline.store.telemetry import version_logs
from batchline.store.telemetry.version_logs import LogLine, add_lines, delete_log, read_lines
from tests.support.processes import wait_until
from workers.logs import sender, version_log
from workers.logs.handler import VersionLogHandler


@pytest.fixture
def log(redis_client):
    return version_log(uuid.uuid4().hex, "talker@1")


@pytest.fixture
def stored(redis_client, log):
    return lambda: [line.text for line in read_lines(redis_client, log.uid)[0]]


def run_captured(log, program):
    process = subprocess.Popen([sys.executable, "-u", "-c", program], stdout=subprocess.PIPE)
    log.capture(process.stdout).join()
    process.wait()
    log.flush()


def test_lines_reach_redis_and_the_workers_log_by_themselves(log, stored, caplog):
    log.write("one")
    log.write("two\n\n100%s\n")
    wait_until(lambda: stored() == ["one", "two", "", "100%s"], "the lines are stored")
    repeated = [r.getMessage() for r in caplog.records if vars(r).get("version") == "talker@1"]
    assert repeated == stored()


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1;31mred\x1b[0m\tnaïve 猫", "red\tnaïve 猫"),
        ("\x1b]0;title\x07\x9b2J\x00\x08", r"\x1b]0;title\x07\x9b2J\x00\x08"),
        ("\u202eevil \ud800", r"\u202eevil \ud800"),
        ("10%\r50%\r100%\r\n", "100%"),
        ("x" * 1000, "x" * 1000),
        ("x" * 100_000, "x" * 1000 + "…"),
        ("猫" * 400, "猫" * 333 + "…"),
    ],
    ids=["colours", "controls", "unicode", "progress", "fits", "long", "wide"],
)
def test_a_line_is_stored_as_short_plain_text(log, stored, written, shown):
    log.write(written)
    log.flush()
    assert stored() == [shown]


def test_a_flood_keeps_its_last_lines_and_counts_the_rest(log, stored):
    log.write("".join(f"{n}\n" for n in range(50_000)))
    log.flush()
    assert stored() == [
        "[49,000 lines came too fast, and were left out]",
        *map(str, range(49_000, 50_000)),
    ]


def test_a_process_that_prints_without_end_is_held_to_the_rate(log, stored, caplog):
    started = time.monotonic()
    run_captured(
        log, "import time\nend = time.time() + 1\nwhile time.time() < end: print('x')\nprint('end')"
    )
    # Beside the rate, one full buffer may be sent at first, and one by `flush`.
    allowed = 2 * 1001 + 201 * (time.monotonic() - started)
    assert 1000 <= caplog.messages.count("x") <= allowed
    assert stored()[-1] == "end"


def test_a_process_output_is_put_together_into_lines(log, stored):
    program = """
import os, time
for piece in b"caf\\xc3", b"\\xa9\\r", b"\\n1%\\r", b"2%\\r", b"3%\\n\\xff\\n", b"y" * 500_000:
    os.write(1, piece)
    time.sleep(0.03)
os.write(1, b"\\nno newline")
"""
    run_captured(log, program)
    assert stored() == ["café", "3%", "\ufffd", "y" * 1000 + "…", "no newline"]


def test_lines_wait_for_a_redis_that_is_away(log, stored, monkeypatch, caplog, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(
            sender, "shared_redis", lambda: redis.Redis.from_url(f"unix://{tmp_path}/none")
        )
        log.write("kept")
        log.flush()
        assert stored() == []
    wait_until(lambda: stored() == ["kept"], "the line is stored")
    assert caplog.messages.count("kept") == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sends_its_own_lines_and_not_its_parents(log, stored):
    def in_child():
        log.write("child")
        wait_until(lambda: "child" in stored(), "the line is stored")

    log.write("parent")
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    log.flush()
    assert (child.exitcode, sorted(stored())) == (0, ["child", "parent"])


def test_a_record_with_a_uid_is_stored_with_its_traceback(log, stored):
    logger = logging.Logger("workers.some")
    logger.addHandler(VersionLogHandler())
    logger.warning("about no version")
    try:
        raise ValueError("bad row")
    except ValueError:
        logger.exception("it raised", extra={"uid": log.uid, "request_id": "r1"})
    log.flush()
    assert stored()[:2] == ["request r1: it raised", "Traceback (most recent call last):"]
    assert stored()[-1] == "ValueError: bad row"


def test_an_exception_that_quotes_a_whole_input_is_cut_in_both_logs(log, stored):
    error = ValueError("row\n" * 100_000)
    record = logging.makeLogRecord({"uid": log.uid, "exc_info": (ValueError, error, None)})
    VersionLogHandler().handle(record)
    log.flush()
    assert stored()[1] == "ValueError: row"
    assert len(TextFormatter().format(record)) < 10_000


def test_a_log_keeps_its_latest_lines(redis_client, log, stored):
    for start in range(0, 3000, 1000):
        add_lines(redis_client, log.uid, [LogLine(0, "", str(start + n)) for n in range(1000)])
    assert stored() == [str(n) for n in range(1000, 3000)]
    assert all(redis_client.ttl(key) > 0 for key in redis_client.keys("*log*"))


def test_the_quietest_logs_go_when_all_are_too_large(redis_client, monkeypatch):
    monkeypatch.setattr(version_logs, "MAX_BYTES", 3500)
    monkeypatch.setattr(version_logs, "MAX_LINES", 1)
    for uid in "abcdddddd":
        add_lines(redis_client, uid, [LogLine(0, "", "x" * 1000)])
    assert [uid for uid in "abcd" if read_lines(redis_client, uid)[0]] == ["b", "c", "d"]


def test_a_deleted_log_takes_no_late_lines(redis_client, log, stored):
    log.write("early")
    log.flush()
    delete_log(redis_client, log.uid)
    log.write("late")
    log.flush()
    assert stored() == []
