"""Turns the URL of a model on another server into the config of a `remote` version."""

from pathlib import Path

from msgspec.structs import replace

from batchline.core.config.options import parse_options
from batchline.core.config.remote_options import RemoteOptions, parse_address
from batchline.core.config.version_config import VersionConfig


def is_model_url(source: object) -> bool:
    return isinstance(source, str) and parse_address(source) is not None


def describe_remote(url: str, config: VersionConfig, folder: Path) -> VersionConfig:
    """Return the config for a remote model, without calling its URL.

    Every version must have files, so the URL is also written to a file in `folder`.
    """
    options = config.runtime_options | {"url": url}
    parse_options(options, RemoteOptions, "runtime_options")
    (folder / "url.txt").write_text(f"{url}\n", errors="replace")
    return replace(config, runtime="remote", runtime_options=options)
