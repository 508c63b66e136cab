"""Carries out an optimization: gathers rows, has candidates written, tries each and picks one."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from django.db.models import QuerySet
from msgspec.structs import replace

from batchline.core.config.version_config import RAW, VersionConfig
from batchline.core.data.generation import generates
from batchline.core.data.items import Block
from batchline.core.data.transcription import transcribes
from batchline.core.errors import BatchlineError
from batchline.core.formatting import amount, percent
from batchline.core.optimization import CandidateReport, OptimizationReport
from batchline.core.system.machine import usable_cores
from batchline.translators import translator_is_code
from registry.artifacts.version_files import local_folder
from registry.models import Optimization
from registry.models.fields import storable
from registry.versions import optimizations, samples
from registry.versions.choices import choices_of
from workers.environments.environment import Environment
from workers.environments.steps import Steps
from workers.lifecycle.instances import start_instance
from workers.lifecycle.preparation import environment_of
from workers.memory.gpu import gpu_of
from workers.optimization import rows, timing
from workers.optimization.baseline import Baseline
from workers.optimization.checking import MIN_REAL_ITEMS
from workers.optimization.conversion import Conversion
from workers.optimization.converters import CONVERTERS
from workers.optimization.data import read_data
from workers.optimization.packages import add_packages, packages_folder
from workers.optimization.trial import Entrant, Subject, Trial, set_pace, too_few_real_rows
from workers.processes import messages


def optimize(attempt: QuerySet[Optimization], device: str, scratch: Path) -> None:
    """Run an attempt to its end, with its files in `scratch`. Raise BatchlineError if it fails."""
    row = attempt.first()
    if not (row and row.original):
        return
    version = row.original.snapshot()
    subject = Subject(
        version,
        samples.find_sample(version.uid),
        device,
        row.allow_loss,
        optimizations.is_trusted(row),
        lambda text: attempt.update(progress=storable(text)[:1000]),
    )
    search = _Search(row, subject, scratch)
    if best := search.run():
        subject.say(f"registering {best.report.name}")
        exact, sample = best.is_exact, subject.sample
        sample = sample.without_answers() if sample and not exact else sample
        optimizations.register_result(
            attempt, best.folder, best.config, sample, search.report, exact
        )
    else:
        optimizations.end(attempt, Optimization.Status.DONE, report=search.report)


def choose(entrants: Sequence[Entrant]) -> Entrant | None:
    """Return the fastest candidate. One that changes answers must beat the exact by the margin."""

    def merit(entrant: Entrant) -> float:
        assert entrant.race
        return entrant.race.gain / (1 if entrant.is_exact else timing.MARGIN)

    return max((e for e in entrants if e.report.verdict == "faster"), key=merit, default=None)


class _Search:
    """One attempt's steps, which fill in `report`."""

    def __init__(self, row: Optimization, subject: Subject, scratch: Path) -> None:
        self._row, self._subject, self._scratch = row, subject, scratch
        self._version = subject.version
        self.report = OptimizationReport(f"Nothing is faster than {self._version}.")

    def run(self) -> Entrant | None:
        """Return the candidate to register, if there is one."""
        subject, version, original = self._subject, self._version, self._row.original
        assert original
        assert original.artifact
        runtime, signature = version.config.runtime, version.signature
        if runtime not in CONVERTERS or generates(signature) or transcribes(signature):
            task = "text generation" if generates(signature) else "speech to text"
            what = task if runtime in CONVERTERS else f"the runtime {runtime}"
            self.report.summary = f"There is no converter for {what}, so no version was made."
            return None
        given = self._read_data()
        given += rows.stored_rows(
            version, subject.sample, own="examples" in choices_of(original).settings
        )
        ordinary = rows.ordinary_rows(version)
        folder = local_folder(original.artifact)
        subject.say("preparing the converter")
        environment = environment_of(version, folder, subject.device)
        entrants, probes = self._convert(folder, environment, given, ordinary)
        if entrants:
            subject.say("running the original")
            start = partial(start_instance, version, folder, subject.device, environment, False)
            with closing(Baseline(start)) as baseline:
                for each in (*given, rows.made_up(ordinary)):
                    baseline.record(each)
                usual = rows.first_items(baseline.answered(False))
                baseline.record(rows.made_up(rows.odd_rows(version, usual, subject.device)))
                baseline.record(rows.made_up(probes, probing=True))
                self._try(entrants, baseline)
        return self._conclude(entrants)

    def _read_data(self) -> list[rows.CheckedRows]:
        if not self._row.reading:
            return []
        self._subject.say("reading the data")
        optimizations.copy_data(self._row, path := self._scratch / "data")
        data = read_data(path, self._row.reading, self._version.signature)
        path.unlink()
        self.report.notes += data.notes()
        return [rows.CheckedRows(rows.DATA, data.blocks, True)]

    def _convert(
        self,
        folder: Path,
        environment: Environment | None,
        given: Sequence[rows.CheckedRows],
        ordinary: Sequence[Block],
    ) -> tuple[list[Entrant], Sequence[Block]]:
        """Have every candidate written that could be accepted. Return those, and the probes."""
        subject, version = self._subject, self._version
        kind = CONVERTERS[str(version.config.runtime)]
        added = add_packages(kind.packages, environment, version.uid, Steps(subject.say))
        real = [block for each in given if each.real for block in each.blocks]
        others = [block for each in given if not each.real for block in each.blocks]
        request = messages.Convert(
            msgspec.json.encode(version),
            str(folder.absolute()),
            subject.device,
            kind.module,
            [str(packages_folder(added))] if added else [],
            messages.pack_blocks(rows.first_items([*real, *others, *ordinary])),
            subject.allow_loss,
            private=any(each.source != rows.EXAMPLES for each in given),
        )
        no_loss = too_few_real_rows(rows.count_distinct(real, MIN_REAL_ITEMS))
        no_loss = no_loss if subject.allow_loss else "it needs --allow-loss"
        entrants = []
        subject.say("starting the converter")
        with closing(Conversion(version, environment, request)) as conversion:
            if conversion.unfit:
                self.report.notes.append(f"Nothing fits: {conversion.unfit}.")
            for number, (name, lossy) in enumerate(conversion.lossy.items()):
                report = CandidateReport(name, "skipped", no_loss if lossy else "")
                self.report.candidates.append(report)
                if report.reason:
                    continue
                subject.say(f"converting to {name}")
                try:
                    written = conversion.write(name, files := self._scratch / str(number))
                except BatchlineError as error:
                    report.reason = str(error)
                else:
                    report.notes = written.notes
                    config = self._placed(written.config)
                    entrants.append(Entrant(report, files, config, lossy=lossy))
            return entrants, conversion.probes

    def _placed(self, config: VersionConfig) -> VersionConfig:
        """Leave the original's packages behind, if a candidate runs nothing that needs them."""
        is_code = translator_is_code(config.translator or RAW)
        same = config.runtime == self._version.config.runtime
        return config if is_code or same else replace(config, environment=None)

    def _try(self, entrants: Sequence[Entrant], baseline: Baseline) -> None:
        report, device = self.report, self._subject.device
        trial = Trial(self._subject, baseline)
        for entrant in entrants:
            trial.run(entrant)
        found = self._version.inspection
        original = CandidateReport(
            str(self._version),
            "original",
            memory_bytes=found.memory_bytes + found.overhead_bytes or None,
            device_bytes=found.device_bytes or None,
        )
        if paces := [pace for each in entrants if each.race for pace in each.race.original]:
            set_pace(original, timing.usual_pace(paces))
        report.candidates.insert(0, original)
        report.checked = {source: count for source, count in baseline.counts.items() if count}
        report.device = gpu.name if (gpu := gpu_of(device)) else f"{usable_cores()} CPU cores"
        report.notes += baseline.notes
        if not trial.timed_on_real:
            report.notes.append("No real row was checked or timed; --data gives some.")

    def _conclude(self, entrants: Sequence[Entrant]) -> Entrant | None:
        report = self.report
        if (best := choose(entrants)) is None:
            margin = percent(timing.MARGIN - 1)
            passed = any(each.report.verdict == "not faster" for each in entrants)
            why = f"none gains {margin}" if passed else "no candidate passed"
            report.summary = f"Nothing is faster than {self._version}: {why}. No version was made."
            return None
        chosen = best.report
        chosen.verdict, report.chosen = "chosen", chosen.name
        answers = "the same answers" if chosen.exact else f"some loss ({chosen.how_it_differs()})"
        if chosen.exact and best.lossy:
            answers += " on the checked rows, though less precision"
        report.summary = (
            f"{chosen.name} is {amount(chosen.latency_gain)} times as fast as {self._version} for "
            f"a lone item, and {amount(chosen.throughput_gain)} times in batches, with {answers}."
        )
        gains = {"light": chosen.latency_gain, "heavy": chosen.throughput_gain}
        for traffic, gain in gains.items():
            if gain and gain * timing.MARGIN < 1:
                report.summary += f" Under {traffic} traffic, the original is the faster."
        return best
