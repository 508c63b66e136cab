"""Runs an inspection in a process of its own, so that a crash or hang cannot harm the worker."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from batchline.core.errors import BatchlineError, Cancelled, InvalidConfig
from batchline.core.samples.sample import TrainingSample
from batchline.core.system.machine import usable_cores
from batchline.core.versions import InspectionResult, Version
from workers.environments.environment import Environment
from workers.lifecycle.inspection.independence import untested
from workers.lifecycle.inspection.messages import InspectionOutcome
from workers.memory.gpu import gpu_of
from workers.memory.host import own_bytes
from workers.processes.messages import Calling, Inspect
from workers.processes.process import ModelProcess, ProcessEnded


def inspect_version(
    version: Version,
    path: Path,
    device: str,
    keep_going: Callable[[], bool] = lambda: True,
    environment: Environment | None = None,
    sample: TrainingSample | None = None,
) -> InspectionOutcome:
    """Inspect a version, and return its completed config, inspection result and sample.

    Raise BatchlineError, with the reason, if it cannot be served. `keep_going` is called about
    every second; when it returns False, this raises Cancelled.
    """
    with closing(_Inspection(version, environment, keep_going)) as inspection:
        return inspection.run(path, device, retest=False, sample=sample)


def retest_version(
    version: Version,
    path: Path,
    device: str,
    keep_going: Callable[[], bool],
    environment: Environment | None = None,
) -> InspectionResult:
    """Test a ready version's batching with its present examples. Return the inspection result."""
    try:
        with closing(_Inspection(version, environment, keep_going)) as inspection:
            return inspection.run(path, device, retest=True).inspection
    except Cancelled:
        raise
    except BatchlineError as error:
        return untested(version.inspection, version.config, f"the test failed ({error!s:.300})")


class _Inspection(ModelProcess):
    """A model's process that inspects its version."""

    def __init__(
        self, version: Version, environment: Environment | None, keep_going: Callable[[], bool]
    ) -> None:
        super().__init__(version, environment, usable_cores())
        self._version = version
        self._keep_going = keep_going
        self._ask_at = 0.0

    def check(self) -> None:
        if time.monotonic() >= self._ask_at:
            if not self._keep_going():
                raise Cancelled("the inspection was stopped")
            self._ask_at = time.monotonic() + 1
        super().check()

    def run(
        self, path: Path, device: str, retest: bool, sample: TrainingSample | None = None
    ) -> InspectionOutcome:
        """Return the final outcome or, if a trial ends the process or hangs, the last one."""
        limits, outcome = self._version.config.batching, None
        self.deadline = last = time.monotonic() + limits.load_timeout_ms / 1000
        version = msgspec.json.encode(self._version)
        gpu = None if retest else gpu_of(device)
        before = gpu and gpu.read()
        try:
            rows = msgspec.json.encode(sample)
            self.send(Inspect(version, str(path.absolute()), device, retest, rows))
            while not (outcome and outcome.final):
                report, seconds = self.receive(), limits.run_timeout_ms / 1000
                if isinstance(report, Calling):
                    seconds = min(seconds, report.seconds or seconds)
                else:
                    outcome = msgspec.json.decode(report.outcome, type=InspectionOutcome)
                    if server := self.find_server():
                        outcome = _with_server(outcome, server, path)
                    if gpu and before and (use := gpu.read()):
                        held = use.held_by(server or self.pid, others=before.used)
                        inspection = replace(outcome.inspection, device_bytes=held)
                        outcome = replace(outcome, inspection=inspection)
                self.deadline = min(last, time.monotonic() + seconds)
        except ProcessEnded as ended:
            if outcome is None:
                reason = self.failed_load(ended, self._version)
                printed = self.printed.decode(errors="replace").strip()
                problem = f"{reason}. It last printed: {printed}" if printed else reason
                raise InvalidConfig(problem) from None
        return outcome


def _with_server(outcome: InspectionOutcome, server: int, folder: Path) -> InspectionOutcome:
    """Add the memory of the server that a model's process has started."""
    files = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    held = outcome.inspection.memory_bytes + own_bytes(server, files)
    return replace(outcome, inspection=replace(outcome.inspection, memory_bytes=held))
