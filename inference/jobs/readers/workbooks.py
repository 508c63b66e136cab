"""Reads a sheet of an Excel workbook. It is written as CSV first, so both follow the same rules."""

import re
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

from batchline.core.errors import BadRequest, TooLarge
from batchline.core.system.disk import DISK_FULL, DiskFull
from inference.jobs import sheet_to_csv
from inference.jobs.readers import delimited
from inference.jobs.readers.rows import Reading, Rows

MAX_WORKBOOK_BYTES = 2**30
# A formula whose result is text may have an empty one.
_BARE_FORMULA = re.compile(rb'<c (?![^<>]*t="str")[^<>]*><f>[^<]*</f>(<v></v>|<v ?/>)?</c>')
_NO_VALUES = (
    "the workbook has formulas that were never computed, and so are empty; "
    "open it in a spreadsheet and save it, to compute them"
)


def read(path: Path, reading: Reading) -> Rows:
    text, sheet = as_csv(path, reading)
    lacks_values = _lacks_values(path)
    rows = delimited.read(text, reading, is_sheet=True, lacks_values=lacks_values)
    unsaved = [_NO_VALUES] if lacks_values else []
    return replace(rows, notes=[f"the sheet {sheet!r} is read", *unsaved, *rows.notes])


def _lacks_values(path: Path) -> bool:
    """Return whether a formula was never computed, which calamine gives as an empty cell."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                with archive.open(name) as file:
                    while block := file.read(2**22):
                        if b"</f>" in block and _BARE_FORMULA.search(block):
                            return True
    return False


def as_csv(path: Path, reading: Reading) -> tuple[Path, str]:
    """Return a CSV file of the sheet that the options ask for, and that sheet's name."""
    size, limit = path.stat().st_size, min(MAX_WORKBOOK_BYTES, reading.max_unpacked_bytes)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > limit:
        raise TooLarge(f"the workbook unpacks to more than {limit} bytes; use CSV or Parquet")
    options, target = reading.options, reading.scratch_file("sheet")
    command = [sys.executable, "-P", "-X", "utf8", "-m", sheet_to_csv.__name__]
    ran = subprocess.run(
        [*command, path, target, options.sheet, options.decimal or ".", str(limit)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    said = ran.stdout.strip()[:1000]
    out_of_memory = (
        ran.returncode in (-signal.SIGABRT, -signal.SIGKILL) or "MemoryError" in ran.stderr
    )
    if out_of_memory or (ran.returncode and "Cell limit exceeded" in said):
        raise TooLarge(
            "a sheet has too many cells to hold in memory; delete any stray cells far from the "
            "table, or use CSV or Parquet"
        )
    if ran.returncode == sheet_to_csv.REFUSED:
        raise BadRequest(said)
    if ran.returncode == sheet_to_csv.DISK_FULL:
        raise DiskFull(DISK_FULL)
    if ran.returncode:
        raise ValueError(ran.stderr.strip().rpartition("\n")[2])
    return target, said
