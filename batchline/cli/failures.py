"""Defines `batchline failures`, which lists the latest failed items."""

from typing import Any

import click

from batchline.cli._monitoring import cause, json_option, read, show
from batchline.cli._tables import table


@click.command("failures")
@click.argument("name", default="")
@click.option("--code", default="", metavar="CODE", help="Only this error, such as model_error.")
@click.option("--limit", type=click.IntRange(1, 500), default=20, show_default=True, metavar="N")
@json_option
def command(name: str, code: str, limit: int, as_json: bool) -> None:
    """List the latest failed items with their causes, of every model or of NAME.

    \b
    Example:
      batchline failures iris --code model_error
    """
    from batchline.client import reports

    def local() -> Any:
        from inference.observability.failed_items import recent_failures
        from registry.versions.resolve import find_model

        model = name and find_model(name).name
        return recent_failures(model=model, code=code, limit=limit)

    show(read(reports.failures, local, name, code, limit), as_json, _print)


def _print(failures: Any) -> None:
    rows = [
        (
            f["time"],
            f["request_id"],
            f"{f['model']}@{f['version']}",
            f["items"],
            f["code"],
            cause(f),
        )
        for f in failures
    ]
    table(("TIME", "REQUEST", "VERSION", "ITEMS", "CODE", "CAUSE"), rows, "No item failed lately.")
