"""Writes one sheet of a workbook as CSV. It runs as a process of its own, with limited memory.

calamine holds the whole rectangle between a sheet's furthest cells, and aborts if memory runs out.
This process prints the sheet's name, or exits with `REFUSED` and prints why.
"""

import csv
import errno
import resource
import sys
from contextlib import suppress
from pathlib import Path

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

REFUSED, DISK_FULL = 3, 4
MAX_MEMORY_BYTES = 4 * 2**30


class _Refusal(Exception):
    pass


def convert(source: Path, target: Path, wanted: str, mark: str, max_bytes: int) -> str:
    """Write the sheet `wanted`, or else the only one with data, and return its name.

    Numbers get the decimal mark `mark`. A line's number is that of its row in the sheet.
    """
    with CalamineWorkbook.from_path(source) as workbook:
        sheet = _named(workbook, wanted) if wanted else _only(workbook)
    with target.open("w", encoding="utf-8", newline="") as file:
        writer, size = csv.writer(file), 0
        for row in sheet.iter_rows(preserve_errors=True):
            size += writer.writerow([_text(cell, mark) for cell in row])
            if size > max_bytes:
                raise _Refusal(f"the sheet's text is larger than {max_bytes} bytes")
    return sheet.name


def _named(workbook: CalamineWorkbook, wanted: str) -> CalamineSheet:
    # Excel does not tell sheets apart by letter case.
    for name in workbook.sheet_names:
        if name.strip().casefold() == wanted.strip().casefold():
            return workbook.get_sheet_by_name(name, load_merged_cells=False)
    raise _Refusal(
        f"no sheet is named {wanted!r}; the workbook has {_listed(workbook.sheet_names)}"
    )


def _only(workbook: CalamineWorkbook) -> CalamineSheet:
    names, found = [], None
    for each in workbook.sheets_metadata:
        if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible:
            sheet = workbook.get_sheet_by_name(each.name, load_merged_cells=False)
            if sheet.height:
                names.append(each.name)
                found = sheet
    if found is None:
        raise _Refusal("the workbook has no visible sheet with data")
    if len(names) > 1:
        raise _Refusal(
            f"{len(names)} sheets have data: {_listed(names)}; name one with the option `sheet`"
        )
    return found


def _listed(names: list[str]) -> str:
    return ", ".join([*map(repr, names[:20]), *["…"] * (len(names) > 20)])


def _text(cell: object, mark: str) -> str:
    if isinstance(cell, float):
        # A sheet has no integers. A larger number may have lost digits, which its exponent shows.
        whole = cell.is_integer() and abs(cell) <= 2**53
        return str(int(cell)) if whole else repr(cell).replace(".", mark)
    return cell.value if isinstance(cell, CellError) else str(cell)


def main(source: str, target: str, wanted: str, mark: str, max_bytes: str) -> int:
    # macOS has no such limit, and a lower one may be set already.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        print(convert(Path(source), Path(target), wanted, mark, int(max_bytes)))
    except _Refusal as error:
        print(error)
    except PasswordError:
        print("the workbook has a password; save it without one")
    except CalamineError as error:
        print(f"cannot read the file as an Excel workbook: {error}")
    except OSError as error:
        if error.errno == errno.ENOSPC:
            return DISK_FULL
        print(f"cannot read the file as an Excel workbook: {error}")
    else:
        return 0
    return REFUSED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
