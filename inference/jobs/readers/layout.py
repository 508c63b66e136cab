"""Which of a file's columns feed which inputs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchline.codecs.json_items import main_input
from batchline.core.errors import BadRequest
from batchline.core.signature import Signature, TensorSpec
from batchline.core.tensors import TEXTS
from inference.jobs.options import JobOptions

# What pandas calls its index, once that has been saved to a file.
_INDEX = re.compile(r"|unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class Feed:
    """One column holds the whole input or, if `spread`, each column holds one element."""

    spec: TensorSpec
    columns: list[int]
    spread: bool


@dataclass
class Layout:
    """Columns are known by their position in `names`."""

    names: Sequence[str]
    id: int | None
    kept: list[int]
    feeds: list[Feed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def used(self) -> list[int]:
        fed = {column for feed in self.feeds for column in feed.columns}
        return sorted({*fed, *self.kept, *([] if self.id is None else [self.id])})

    def listed(self, columns: Sequence[int]) -> str:
        names = [self.names[column][:40] for column in columns if self.names[column]]
        return ", ".join(names if len(names) <= 12 else [*names[:10], "…", names[-1]]) or "none"


def folded(name: str) -> str:
    return name.strip().casefold()


def is_required(spec: TensorSpec) -> bool:
    return spec.default is None and not spec.optional


def vector_input(signature: Signature) -> TensorSpec | None:
    """The input that takes a file's numeric columns, whatever their names."""
    spec = main_input(signature)
    if spec is None or spec.datatype in TEXTS or not spec.shape:
        return None
    return spec if -1 not in spec.shape or spec.shape == (-1,) else None


def lay_out(
    signature: Signature, options: JobOptions, names: Sequence[str], numeric: Sequence[float]
) -> Layout:
    """`numeric` is the share of each column's cells that are numbers. Raises BadRequest."""
    finder = _Finder(names)
    layout = Layout(names, finder.find("id"), [])
    everything = layout.listed(range(len(names)))

    def named(name: str, option: str) -> int:
        column = finder.find(name)
        if column is None:
            raise BadRequest(f"no column {name!r}; the file has {everything}", option)
        return column

    layout.kept = list(dict.fromkeys(named(name, "keep") for name in options.keep))
    vector = vector_input(signature)
    if options.columns and vector is None:
        raise BadRequest("only for a version whose one input is a vector of numbers", "columns")
    missing = []
    for spec in signature.inputs:
        if options.columns and spec is vector:
            chosen = [named(name, "columns") for name in options.columns]
            if not _fills(chosen, spec):
                raise BadRequest(f"{len(chosen)} columns cannot fill {spec}", "columns")
            layout.feeds.append(Feed(spec, chosen, True))
        elif (column := finder.find(spec.name, signature.input_names)) is not None and not (
            spec is vector and _is_element(column, spec, numeric)
        ):
            layout.feeds.append(Feed(spec, [column], False))
        elif _fills(numbered := finder.numbered(spec.name), spec):
            layout.feeds.append(Feed(spec, numbered, True))
        elif is_required(spec):
            missing.append(spec)
    if vector and missing:
        _spread(layout, vector, numeric, everything)
    elif missing or (signature.inputs and not layout.feeds):
        wanted = ", ".join(spec.name for spec in (missing or signature.inputs)[:20])
        raise BadRequest(f"missing column: {wanted}; the file has {everything}")
    if unused := sorted(set(range(len(names))) - {*layout.used} - finder.index_columns):
        layout.notes.append(f"columns that are not used: {layout.listed(unused)}")
    return layout


def _is_element(column: int, spec: TensorSpec, numeric: Sequence[float]) -> bool:
    """In x,y,z the first column is a coordinate, though it has the vector's name."""
    size = math.prod(spec.shape)
    enough = sum(share > 0 for share in numeric) >= size
    return size > 1 and (numeric[column] == 1 or (numeric[column] >= 0.5 and enough))


def _spread(layout: Layout, spec: TensorSpec, numeric: Sequence[float], everything: str) -> None:
    taken = {layout.id, *(column for feed in layout.feeds for column in feed.columns)}
    free = [
        column
        for column, name in enumerate(layout.names)
        if column not in taken and not _INDEX.fullmatch(folded(name))
    ]
    numbers = [column for column in free if numeric[column] >= 0.5]
    doubtful = [column for column in free if numeric[column] > 0]
    choices = (
        [column for column in numbers if column not in layout.kept],
        numbers,
        [column for column in doubtful if column not in layout.kept],
        # A column of codes that is kept must not stand in for a number that is missing.
        [] if numbers else doubtful,
    )
    for columns in choices:
        if _fills(columns, spec):
            layout.feeds.append(Feed(spec, columns, True))
            layout.notes.append(f"{spec.name} is read from the columns {layout.listed(columns)}")
            return
    count = math.prod(spec.shape)
    wanted = f"{count} numeric columns" if count > 0 else "numeric columns"
    remedy = "; choose them with the option `columns`" if len(doubtful) >= count > 0 else ""
    raise BadRequest(
        f"missing column: {spec.name}, or {wanted} to fill it; the file has {everything}, "
        f"of which {len(numbers)} are numeric{remedy}"
    )


def _fills(columns: Sequence[int], spec: TensorSpec) -> bool:
    if not columns or not spec.shape:
        return False
    return spec.shape == (-1,) or (-1 not in spec.shape and len(columns) == math.prod(spec.shape))


class _Finder:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._by_folded: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            self._by_folded.setdefault(folded(name), []).append(column)
        self.index_columns = {at for at, name in enumerate(names) if _INDEX.fullmatch(folded(name))}

    def find(self, name: str, others: frozenset[str] = frozenset()) -> int | None:
        """An exact match wins, and a column that is exactly one of `others` is not this one."""
        alike = self._by_folded.get(folded(name), [])
        found = [column for column in alike if self._names[column] == name]
        found = found or [column for column in alike if self._names[column] not in others]
        if len(found) > 1:
            raise BadRequest(f"{len(found)} columns are named {name!r}; rename all but one")
        return found[0] if found else None

    def numbered(self, name: str) -> list[int]:
        """The columns x_0, x_1 and so on (or x0, x.0, x[0], or from 1), in their numbers' order."""
        pattern = re.compile(rf"{re.escape(folded(name))}[_.\[ ]?([0-9]{{1,7}})\]?")
        matches = (pattern.fullmatch(folded(each)) for each in self._names)
        found = sorted((int(match[1]), column) for column, match in enumerate(matches) if match)
        numbers = [number for number, _ in found]
        first = min(numbers[0], 1) if numbers else 0
        whole = numbers == list(range(first, first + len(numbers)))
        return [column for _, column in found] if whole else []
