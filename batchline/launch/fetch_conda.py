"""Installs packages from conda-forge. It runs as a child process: `PREFIX SCRATCH SPEC...`.

The variable CONDA_CHANNEL names a mirror to use in place of conda-forge.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def fetch(channel: str, prefix: Path, scratch: Path, specs: list[str]) -> None:
    records = await solve(
        [channel],
        specs,
        gateway=Gateway(cache_dir=scratch / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(
        records, target_prefix=prefix, cache_dir=scratch / "packages", show_progress=False
    )


if __name__ == "__main__":
    channel = os.environ.get("CONDA_CHANNEL") or "conda-forge"
    asyncio.run(fetch(channel, Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
