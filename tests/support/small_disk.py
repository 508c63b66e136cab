"""A small file system of a test's own, which it can fill."""

import errno
import subprocess
from contextlib import contextmanager

import pytest


class SmallDisk:
    def __init__(self, folder):
        self._filler = folder / "filler"

    def fill(self):
        with self._filler.open("ab", buffering=0) as file, pytest.raises(OSError) as raised:  # noqa: PT011, PT012
            while True:
                file.write(bytes(2**16))
        assert raised.value.errno == errno.ENOSPC

    def free(self):
        self._filler.unlink()


@contextmanager
def small_disk(folder, megabytes=64):
    """Mount one on the folder, or skip the test where that is not allowed."""
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
