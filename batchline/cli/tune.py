"""Defines `batchline tune`, which times a version and proposes its batching."""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from batchline.cli import setup_django
from batchline.cli._monitoring import json_option, show
from batchline.cli._tables import printable, table
from batchline.core.names import parse_ref

if TYPE_CHECKING:
    from batchline.client.interfaces import TuningSubject

_BAR = 24


def _counts(most: int) -> Any:
    def split(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
        one: Any = click.IntRange(1, most)
        parts = [] if text is None else text.split(",")
        return sorted({one.convert(part, option, context) for part in parts})

    return split


@click.command("tune")
@click.argument("ref")
@click.option(
    "--p99",
    type=click.IntRange(1, 3_600_000),
    default=100,
    show_default=True,
    metavar="MS",
    help="The time within which 99% of items should be answered.",
)
@click.option(
    "--batch-sizes",
    "sizes",
    default="1,2,4,8,16,32,64,128,256",
    callback=_counts(65_536),
    metavar="N,N",
    help="Default: 1, 2, 4 and so on to 256, stopping once a batch is far too slow.",
)
@click.option(
    "--threads",
    callback=_counts(1024),
    metavar="N,N",
    help="Default: 1, 2, 4 and so on to every core, if the runtime has the option.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 600),
    default=1,
    show_default=True,
    metavar="S",
    help="How long to time each combination; at least 5 batches are run.",
)
@click.option("--device", default="auto", metavar="auto|cpu|cuda:N", help="As for a worker.")
@click.option("--apply", is_flag=True, help="Make the proposed change.")
@json_option
def command(
    ref: str,
    p99: int,
    sizes: list[int],
    threads: list[int],
    seconds: float,
    device: str,
    apply: bool,
    as_json: bool,
) -> None:
    """Time REF over batch sizes and thread counts, and propose the batching that meets a p99.

    It loads the version on this machine, and runs its examples or else a dummy input. With
    BATCHLINE_URL it sends the examples to that server instead. Exits with 1 if nothing meets the
    p99. Applying another thread count makes a new version, and moves no alias.

    \b
    Example:
      batchline tune iris --p99 50 --apply
    """
    from batchline.client.timing import tune_subject

    # What the model prints must not end up in the report.
    with redirect_stdout(sys.stderr):
        subject = _open(ref, device, max(sizes))
        say = partial(click.echo, err=True)
        report = tune_subject(subject, p99, sizes, threads, seconds, apply, say)
    show(report, as_json, _print)
    if not report["chosen"]:
        least = min(point["item_p99_ms"] for point in report["points"] if point["load_items"])
        raise click.ClickException(
            f"nothing meets a p99 of {p99} ms; the least measured is {least:,.1f} ms. "
            "Raise --p99, or use a faster device or a smaller model"
        )


def _open(ref: str, device: str, most_items: int) -> "TuningSubject":
    from batchline.client.connection import Connection
    from batchline.client.tuning import RemoteSubject

    if connection := Connection.from_environment():
        return RemoteSubject(connection, parse_ref(ref))
    setup_django()
    from workers.lifecycle.tuning import LocalSubject

    return LocalSubject(parse_ref(ref), device, most_items)


def _print(report: Any) -> None:
    import yaml

    click.echo(printable("{version}, on {inputs}.".format(**report)))
    click.echo("Measured {where}.\n".format(**report))
    chosen, fastest = report["chosen"], max(p["items_per_second"] for p in report["points"])
    rows = [
        (
            point["threads"] or "",
            point["max_items"],
            *(f"{point[key]:,.2f}" for key in ("batch_p50_ms", "batch_p99_ms")),
            "~" * (not point["load_items"]) + f"{point['item_p99_ms']:,.2f}",
            f"{point['items_per_second']:,.1f}",
            "#" * round(point["items_per_second"] / fastest * _BAR),
            "proposed"
            if point == chosen
            else "too slow" * (point["item_p99_ms"] > report["p99_ms"]),
        )
        for point in report["points"]
    ]
    table(("THREADS", "BATCH", "P50 MS", "P99 MS", "ITEM P99 MS", "ITEMS/S", "", ""), rows, "")
    click.echo("\n~ marks an estimate: the batch that an item just missed, and then its own.")
    if not chosen:
        return
    click.echo(
        "The proposal had a p99 of {item_p99_ms:,.2f} ms over {load_items:,} items that arrived "
        "at random, {load_per_second:,.1f} a second. More traffic than that on one worker "
        "may miss the p99.".format(**chosen)
    )
    click.echo(f"\nFor a p99 of {report['p99_ms']} ms:\n\n{yaml.safe_dump(report['proposal'])}")
    applied = report["applied_to"]
    if applied is None:
        click.echo("Nothing was changed; --apply does that.")
    elif applied == report["version"]:
        click.echo(f"Applied to {applied}.")
    else:
        model, _, number = applied.partition("@")
        click.echo(
            f"Applied to a new version, {applied}, since a version's threads are fixed. "
            f"Once it is ready, release it: batchline alias set {model} live {number}"
        )
