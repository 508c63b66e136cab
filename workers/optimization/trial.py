"""Tries one candidate as a version: inspects, loads, checks and times it."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.signature import Signature
from batchline.core.errors import BatchlineError, Forbidden, InvalidConfig
from batchline.core.optimization import CandidateReport
from batchline.core.samples.sample import TrainingSample
from batchline.core.versions import Version
from registry.artifacts.version_files import list_files
from registry.versions.checks import check_version
from workers.environments.environment import Environment
from workers.environments.provision import Provider
from workers.execution.instance import Instance
from workers.execution.model_errors import BrokenProcess
from workers.lifecycle.examples import check_examples
from workers.lifecycle.inspection.process import inspect_version
from workers.lifecycle.instances import start_instance
from workers.optimization import timing
from workers.optimization.baseline import Baseline, answer
from workers.optimization.checking import MIN_ITEMS, MIN_REAL_ITEMS, Checked, Checker
from workers.optimization.rows import count_distinct, first_items
from workers.processes.instance import ProcessInstance
from workers.runtimes.tabular.converted.shortcut import ALWAYS_CONVERTED_ITEMS

_NEEDS_TRUST = (
    "it keeps the original's code, so it can be registered only by one who may trust code, on a "
    "server with BATCHLINE_ALLOW_CODE=1 or at its own command line"
)


@dataclass(frozen=True)
class Subject:
    """The version that is being optimized, and the terms on which that was asked for."""

    version: Version
    sample: TrainingSample | None
    device: str
    allow_loss: bool
    # Whether a new version may run code.
    trusted: bool
    # Is told what is being done.
    say: Callable[[str], object]


@dataclass
class Entrant:
    """A candidate's files and config, and what has been found out about it."""

    report: CandidateReport
    folder: Path
    config: VersionConfig
    race: timing.Race | None = None
    # Whether it gives up precision by design.
    lossy: bool = False

    @property
    def is_exact(self) -> bool:
        """Return whether it keeps the answers. Lower precision may change some that are unseen."""
        return bool(self.report.exact) and not self.lossy


class Trial:
    """Tries candidates against one loaded original."""

    def __init__(self, subject: Subject, baseline: Baseline) -> None:
        self._subject, self._baseline = subject, baseline
        # The candidates that compute something else than the original does.
        self._wrong: list[str] = []
        self._checker = Checker(subject.version, subject.device, baseline.batches)
        self._items = count_distinct(baseline.answered(False), MIN_ITEMS)
        self._real_items = count_distinct(baseline.answered(True), MIN_REAL_ITEMS)
        self.timed_on_real = bool(self._real_items)
        items = first_items(baseline.answered(self.timed_on_real))
        if not items:
            raise BatchlineError("the original answers none of the rows; give --data that it does")
        original = baseline.instance
        most = original.max_items * original.batches_a_claim
        self._workload = timing.plan_workload(_timer(original), items, most)

    def run(self, entrant: Entrant) -> None:
        """Fill in a candidate's report. Its verdict becomes rejected, not faster or faster."""
        report = entrant.report
        report.verdict = "rejected"
        if bases := [name for name in self._wrong if report.name.startswith(f"{name}-")]:
            report.reason = f"it is made from {bases[0]}, which is wrong"
            return
        try:
            self._subject.say(f"loading {report.name}")
            with closing(self._load(entrant)) as instance:
                self._judge(entrant, instance)
        except BatchlineError as error:
            report.reason = f"{error!s:.1000}"
        except BrokenProcess as ended:
            if not self._baseline.instance.alive:
                raise BatchlineError(f"the original {ended} while it was timed") from None
            report.reason = f"it {ended}"

    def _judge(self, entrant: Entrant, instance: Instance) -> None:
        report, say, baseline = entrant.report, self._subject.say, self._baseline
        found = instance.version.inspection
        report.memory_bytes = found.memory_bytes + found.overhead_bytes
        report.device_bytes = found.device_bytes or None
        say(f"checking {report.name}")
        most = instance.max_items
        if entrant.config.runtime_options.get("converted"):
            # Its library may run larger batches, and those would show nothing of the conversion.
            instance.max_items = min(most, ALWAYS_CONVERTED_ITEMS)
        checked = self._checker.check([answer(instance, each.blocks) for each in baseline.batches])
        instance.max_items = most
        report.difference, report.made_up_difference = checked.real, checked.made_up
        report.exact = not checked.inexact
        if checked.far_off and not entrant.lossy:
            self._wrong.append(report.name)
            report.reason = (
                f"it is wrong, and not just less precise, on {checked.far_off:,} of the made-up "
                "rows of other lengths or sizes"
            )
            return
        report.reason = self._objection(checked) or self._check_examples(entrant, instance)
        if not checked.fails_alike:
            return
        say(f"timing {report.name}")
        race = timing.race(_timer(baseline.instance), _timer(instance), self._workload)
        entrant.race = race
        set_pace(report, timing.usual_pace(race.candidate))
        report.latency_gain, report.throughput_gain = race.latency_gain, race.throughput_gain
        if not report.reason:
            report.verdict = "faster" if race.is_faster else "not faster"
            if race.gain >= timing.MARGIN and not race.is_faster:
                report.reason = "its gain may be noise; try again when the worker is less busy"

    def _objection(self, checked: Checked) -> str:
        """Return why a candidate with these answers is rejected, or "" if it is not."""
        if not checked.inexact:
            problem = f"only {self._items} different rows were checked, and it takes {MIN_ITEMS}"
            return "" if self._items >= MIN_ITEMS else f"{problem}; give --data"
        if checked.fault or self._subject.allow_loss:
            return checked.fault or too_few_real_rows(self._real_items)
        return f"{checked.inexact}. Only --allow-loss accepts that"

    def _check_examples(self, entrant: Entrant, instance: Instance) -> str:
        """Return why the examples reject a candidate. If loss is allowed, they give way."""
        try:
            check_examples(instance, [each for each in entrant.config.examples if each.outputs])
        except InvalidConfig:
            if not self._subject.allow_loss:
                return "it does not give the outputs that the examples expect"
            entrant.config = _expecting_nothing(entrant.config)
            entrant.report.notes += ("Its examples keep their inputs, and expect no outputs.",)
        return ""

    def _load(self, entrant: Entrant) -> Instance:
        """Inspect a candidate as registration will, and load it where it would be served."""
        subject, folder = self._subject, entrant.folder
        try:
            config = check_version(entrant.config, list_files(folder), subject.trusted)
        except Forbidden:
            raise Forbidden(_NEEDS_TRUST) from None
        original = subject.version
        pending = Version(original.uid, original.model, 0, _expecting_nothing(config))
        pending = replace(pending, trusted=subject.trusted)

        def attempt(environment: Environment | None) -> Instance:
            version = self._inspect(pending, folder, environment)
            if part := _other_part(original.reporting_signature, version.reporting_signature):
                raise InvalidConfig(f"its signature differs from the original's in {part}")
            return start_instance(version, folder, subject.device, environment, shared=False)

        return Provider(pending, folder, subject.device, say=subject.say).derive(attempt).result

    def _inspect(self, pending: Version, folder: Path, environment: Environment | None) -> Version:
        sample, device = self._subject.sample, self._subject.device
        found = None
        if sample:
            # The reason may quote a training row, so it is sought again without them.
            with suppress(BatchlineError):
                rows = sample.without_answers()
                found = inspect_version(pending, folder, device, lambda: True, environment, rows)
        if found is None:
            try:
                found = inspect_version(pending, folder, device, lambda: True, environment)
            except BatchlineError as error:
                raise InvalidConfig(f"it cannot be served: {error}") from None
            if sample:
                raise InvalidConfig("it cannot be served: it fails on the training sample")
        return replace(pending, config=found.config, inspection=found.inspection)


def too_few_real_rows(count: int) -> str:
    """Return why a loss cannot be judged on so many real rows, or "" if it can."""
    problem = f"judging its loss takes {MIN_REAL_ITEMS} different real rows"
    return "" if count >= MIN_REAL_ITEMS else f"{problem}, and there are {count}; give --data"


def set_pace(report: CandidateReport, pace: timing.Pace) -> None:
    report.latency_ms, report.items_per_second = 1000 * pace.lone, 1 / pace.batched


def _timer(instance: Instance) -> timing.Timer:
    assert isinstance(instance, ProcessInstance)
    return instance.time


def _expecting_nothing(config: VersionConfig) -> VersionConfig:
    return replace(config, examples=tuple(replace(each, outputs={}) for each in config.examples))


def _other_part(original: Signature, candidate: Signature) -> str:
    """Name the first part in which two signatures differ. A candidate may offer more on request."""
    if not original.on_request:
        candidate = replace(candidate, on_request=())
    for part in Signature.__struct_fields__:
        ours, theirs = getattr(original, part), getattr(candidate, part)
        if ours != theirs:
            specs = [] if isinstance(ours, bool) else [s for s in ours if s not in theirs]
            return f"{part}: {specs[0].name}" if specs else part
    return ""
