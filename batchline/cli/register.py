"""Defines `batchline register`, which makes a model's next version."""

import time
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click

from batchline.cli import _moves, _options, _records
from batchline.cli._registry import open_registry
from batchline.cli._tables import with_flags
from batchline.core.errors import BadRequest
from batchline.core.names import check_name


@click.command("register")
@click.argument("name")
@click.argument("source", nargs=-1, required=True)
@click.option("--config", type=click.File("rb"), metavar="FILE", help="YAML or JSON; - is stdin.")
@click.option(
    "--example",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="A table of training data, which gives the signature and some rows to try.",
)
@click.option(
    "--keep-rows/--no-keep-rows",
    default=True,
    help="Whether the version keeps some of the example's rows, its categories and statistics.",
)
@_options.reading("example")
@_records.metric
@_records.param
@_records.tag
@_records.description
@click.option(
    "--if-changed",
    is_flag=True,
    help="If a version was registered with the same files and config, use that one.",
)
@click.option("--team", metavar="TEAM", help="The team of a new model. By default, the key's.")
@click.option("--alias", metavar="A", help="Move this alias to the version once it is ready.")
@_moves.reason
@_moves.allow_breaking
@click.option("--trust-code", is_flag=True, help="Accept files that run code when loaded.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="S",
    help="Stop waiting after S seconds. By default, wait as long as a worker runs.",
)
def command(
    name: str,
    source: tuple[str, ...],
    config: BinaryIO | None,
    example: Path | None,
    keep_rows: bool,
    metric: tuple[str, ...],
    param: tuple[str, ...],
    tag: tuple[str, ...],
    description: str | None,
    if_changed: bool,
    team: str | None,
    alias: str | None,
    reason: str,
    allow_breaking: bool,
    trust_code: bool,
    timeout: float | None,
    **reading: str | None,
) -> None:
    """Make the next version of NAME, wait until it is ready, and print NAME@N.

    SOURCE is a file, several files, a folder, an archive or hf:org/repo[@revision].
    In a repository of GGUF files, hf:org/repo:Q4_K_M chooses the quantization.

    \b
    Example:
      batchline register iris model.onnx --alias staging
      batchline register churn model.skops --example train.csv
    """
    from tqdm import tqdm

    from batchline.client.example.files import sample_file
    from batchline.client.registering import PendingVersionPoller, point_alias
    from batchline.core.config.inferred import inferred_settings
    from batchline.core.config.version_config import MAX_CONFIG_BYTES, VersionConfig, read_config
    from batchline.core.metadata import Registration
    from batchline.core.samples.matching import for_config
    from registry.sources import prepare

    check_name(name, "model")
    if alias is not None:
        check_name(alias, "alias")
    given = read_config(config.read(MAX_CONFIG_BYTES + 1)) if config else VersionConfig()
    metadata = _records.metadata(description, _records.tag_changes(tag, ()), metric, param)
    try:
        sample = sample_file(example, keep_rows=keep_rows, options=reading) if example else None
    except BadRequest as error:
        raise BadRequest(with_flags(error.message), error.path) from None
    registry = open_registry()
    remote = len(source) == 1 and (source[0].startswith("hf:") or "://" in source[0])
    files = source[0] if remote else [Path(path) for path in source]
    with prepare(files, given, allowed_urls=None, show_progress=True) as prepared:
        inferred = inferred_settings(given, prepared.config)
        size = sum(path.stat().st_size for path in prepared.folder.rglob("*") if path.is_file())
        with tqdm(
            desc="storing", total=size, unit="B", unit_scale=True, delay=1, mininterval=1
        ) as bar:
            version = registry.add_version(
                name,
                prepared.folder,
                prepared.config,
                origin=prepared.label,
                trust_code=trust_code,
                progress=bar.update,
                registration=Registration(
                    **metadata,
                    if_changed=if_changed,
                    team=team or "",
                    inferred=inferred,
                    sample=sample and for_config(sample, prepared.config),
                ),
            )
    number = version["version"]
    if version.get("unchanged"):
        click.echo(f"note: no new version: {name}@{number} has these files and config", err=True)
    poller = PendingVersionPoller(registry, name, number, timeout, partial(click.echo, err=True))
    while pause := poller.poll():
        time.sleep(pause)
    version = poller.version
    for note in version["notes"]:
        click.echo(f"note: {note}", err=True)
    if version["runs_alone"]:
        click.echo(f"note: it runs one item at a time: {version['runs_alone']}", err=True)
    elif version["keys_apart"]:
        click.echo(f"note: each batch holds one key's items: {version['keys_apart']}", err=True)
    if alias and alias not in version["aliases"]:
        options = _records.given(reason=reason, allow_breaking=allow_breaking)
        _moves.announce(registry, name, alias, "move", False, number)
        _moves.require_live(point_alias(registry, name, alias, number, **options))
    click.echo(f"{name}@{number}")
