"""Tests that a job survives the death of every process."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
def test_a_job_gives_the_same_output_after_every_process_was_killed():
    command = [sys.executable, "-m", "benchmarks.jobs", "--only", "kills"]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
