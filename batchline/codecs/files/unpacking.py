"""Lists the errors that a damaged, encrypted or foreign archive raises when it is read."""

import lzma
import sys
import tarfile
import zipfile
import zlib

UNPACKING_ERRORS: tuple[type[Exception], ...] = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
    EOFError, OSError, RuntimeError, ValueError,
)  # fmt: skip

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError

    UNPACKING_ERRORS += (ZstdError,)
