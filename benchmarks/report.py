"""Defines a benchmark's report and targets, and the command that prints and records them."""

import functools
import os
import resource
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import click
import psutil

from benchmarks import BenchmarkFailed, summary
from benchmarks.markdown import number, rewrite, table

_NOTABLE_STEAL = 0.03

Rule = Literal["at least", "at most", "above", "under"]


@dataclass(frozen=True)
class Target:
    what: str
    measured: float
    rule: Rule
    bound: float
    unit: str = ""
    # A target that is not required is shown as missed, but does not fail the command.
    required: bool = True

    @property
    def met(self) -> bool:
        return {
            "at least": self.measured >= self.bound,
            "at most": self.measured <= self.bound,
            "above": self.measured > self.bound,
            "under": self.measured < self.bound,
        }[self.rule]


def must_and_aim(
    what: str, measured: float, rule: Rule, must: float | None, aim: float | None
) -> list[Target]:
    """A required target and one that is only aimed for, on one figure. None leaves one out."""
    bounds = ((must, True), (aim, False))
    return [
        Target(what, measured, rule, bound, required=required)
        for bound, required in bounds
        if bound is not None
    ]


@dataclass(frozen=True)
class Report:
    """Blocks of Markdown, followed by the targets. `files` are charts, by name."""

    blocks: Sequence[str]
    targets: Sequence[Target] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [
            (
                target.what,
                number(target.measured) + target.unit,
                f"{target.rule} {target.bound:.3g}{target.unit}"
                + " (an aim)" * (not target.required),
                "met" if target.met else "**missed**",
            )
            for target in self.targets
        ]
        verdicts = [table(("target", "measured", "needed", "verdict"), rows)] if rows else []
        return "\n\n".join([*self.blocks, *verdicts])

    def for_docs(self) -> str:
        """Return the figures alone. Verdicts are for developers, and stay in the terminal."""
        rows = {target.what: number(target.measured) + target.unit for target in self.targets}
        measured = [table(("measure", "figure"), rows.items())] if rows else []
        return "\n\n".join([*self.blocks, *measured])


def progress(message: str) -> None:
    click.echo(message, err=True)


def several(choices: Sequence[str], *names: str) -> Callable[[Any], Any]:
    """An option that takes some of `choices`, with commas between, and all by default."""

    def split(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        chosen = dict.fromkeys(text.split(","))
        return [click.Choice(choices).convert(name, option, context) for name in chosen]

    return click.option(*names, default=",".join(choices), callback=split, metavar="A,B")


def with_steal(report: Report, busy: float, stolen: float) -> Report:
    """Say so if the host of a virtual machine kept the cores from it for long."""
    share = stolen / ((busy + stolen) or 1)
    if share < _NOTABLE_STEAL:
        return report
    note = f"The host withheld {share:.0%} of the CPU time that this run asked for."
    return replace(report, blocks=[*report.blocks, note])


def _busy_and_stolen() -> tuple[float, float]:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.softirq, getattr(times, "steal", 0.0)


def benchmark(name: str) -> Callable[[Callable[..., Report]], click.Command]:
    """Make a command of a function that measures. It exits with 1 if a target is missed."""

    def decorate(measure: Callable[..., Report]) -> click.Command:
        @click.command(name, context_settings={"show_default": True})
        @click.option("--write", is_flag=True, help="Put the figures in the docs.")
        @functools.wraps(measure)
        def command(write: bool, **options: Any) -> None:
            # A server must not find the developer's own Redis or database through these.
            for variable in [key for key in os.environ if key.startswith("BATCHLINE_")]:
                del os.environ[variable]
            # Each waiting call is a socket here and in the server, which inherits the limit.
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_000)), hard))
            try:
                before = _busy_and_stolen()
                report = measure(**options)
                busy, stolen = _busy_and_stolen()
                click.echo(with_steal(report, busy - before[0], stolen - before[1]))
                if write:
                    rewrite(summary.TABLES_PAGE, name, report.for_docs())
                    for file, text in report.files.items():
                        (summary.CHARTS / file).write_text(text)
                    summary.write()
            except* BenchmarkFailed as errors:
                raise click.ClickException(str(errors.exceptions[0])) from None
            if not all(target.met for target in report.targets if target.required):
                raise SystemExit(1)

        return command

    return decorate
