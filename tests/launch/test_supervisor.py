"""The supervisor, in a process of its own, over shell scripts."""

import signal
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import Process, is_running, wait_until

SUPERVISE = """
import sys
from batchline.launch.supervisor import Service, supervise
seconds, *scripts = sys.argv[1:]
supervise([Service(f"s{n}", ["sh", "-c", s], n, float(seconds)) for n, s in enumerate(scripts)])
"""
IDLE = "echo started; while :; do sleep 0.05; done"
DEAF = f"trap 'echo asked' TERM; {IDLE}"


@pytest.fixture
def supervise(tmp_path):
    started = []

    def start(*scripts, stop_seconds=600):
        command = [sys.executable, "-c", SUPERVISE, stop_seconds, *scripts]
        process = Process(command, tmp_path / "log", cwd=tmp_path)
        started.append(process)
        process.wait_until(lambda: process.log.count("started") >= len(scripts), "its services")
        return process

    yield start
    for process in started:
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stage_has_ended_before_the_next_is_asked(supervise, number):
    slow = f"trap 'sleep 0.2; echo first; exit' TERM; {IDLE}"
    supervisor = supervise(slow, f"trap 'echo second; exit' TERM; {IDLE}")
    assert supervisor.terminate(number) == 0
    assert supervisor.log.split()[-2:] == ["first", "second"]


def test_a_service_that_will_not_stop_is_killed(supervise):
    supervisor = supervise(DEAF, stop_seconds=0.2)
    children = supervisor.children()
    assert supervisor.terminate() == 0
    assert "s0 is slow to stop" in supervisor.log
    wait_until(lambda: not any(map(is_running, children)))


def test_a_second_interrupt_stops_at_once(supervise):
    supervisor = supervise(DEAF)
    supervisor.send_signal(signal.SIGINT)
    supervisor.wait_until(lambda: "asked" in supervisor.log, "SIGTERM")
    wait_until(lambda: supervisor.send_signal(signal.SIGINT) or not supervisor.alive)
    assert supervisor.wait() == 0


def test_what_a_dead_service_left_running_is_killed_before_it_restarts(supervise, tmp_path):
    once = "[ -e left ] || { sleep 600 & echo $! > left; exit 3; }"
    supervisor = supervise(f"{once}; {IDLE}")
    assert "s0 exited with 3; starting it again" in supervisor.log
    with suppress(psutil.NoSuchProcess):
        assert not is_running(psutil.Process(int((tmp_path / "left").read_text())))
