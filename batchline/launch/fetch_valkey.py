"""Installs Valkey from conda-forge into `FOLDER/prefix`. It runs as a child process."""

import asyncio
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def fetch(scratch: Path) -> None:
    records = await solve(
        ["conda-forge"],
        ["valkey-server>=9,<10"],
        gateway=Gateway(cache_dir=scratch / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(
        records,
        target_prefix=scratch / "prefix",
        cache_dir=scratch / "packages",
        show_progress=False,
    )


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1])))
