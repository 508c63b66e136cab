"""Decides which columns of a table feed which inputs, for a file or a DataFrame."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.columns import check_width, folded, is_index, only_count
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import TEXTS
from batchline.core.errors import BadRequest
from batchline.core.near_match import near_match

# As the option `columns`, it says that the numeric columns stand in the model's order.
IN_ORDER = ("*",)
_MAX_SPELLED_OUT = 40
# An export of the prediction log is known by these columns.
_OF_EXPORT = frozenset({"request_id", "model_version", "error_code", "client_id", "parameters"})


@dataclass(frozen=True)
class TableHeader:
    """What a reader knows of a table before it reads the rows."""

    names: Sequence[str]
    # The share of each column's cells that are numbers.
    numeric: Sequence[float]
    # False if the table has no header, so that `names` only number its columns.
    headed: bool = True
    is_file: bool = True


@dataclass(frozen=True)
class ColumnFeed:
    """The columns that feed one input: one holds it all or, if `spread`, each holds an element."""

    spec: TensorSpec
    columns: list[int]
    spread: bool


@dataclass
class TableLayout:
    """Says which column is the id, which are kept, and which feed inputs.

    Columns are given by their position in `names`.
    """

    names: Sequence[str]
    id: int | None = None
    kept: list[int] = field(default_factory=list)
    feeds: list[ColumnFeed] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Only in an export of the prediction log: the column of each row's parameters.
    parameters: int | None = None

    @property
    def fed(self) -> set[int]:
        return {column for feed in self.feeds for column in feed.columns}

    @property
    def used(self) -> list[int]:
        single = [column for column in (self.id, self.parameters) if column is not None]
        return sorted({*self.fed, *self.kept, *single})

    def listed(self, columns: Iterable[int]) -> str:
        return _listed([self.names[column] for column in columns])


def vector_input(signature: Signature) -> TensorSpec | None:
    """Return the input that columns may fill by their positions, if there is one."""
    spec = main_input(signature)
    if spec is None or spec.datatype in TEXTS or not spec.shape:
        return None
    return spec if -1 not in spec.shape or spec.shape == (-1,) else None


def lay_out(
    signature: Signature,
    table: TableHeader,
    columns: Sequence[str] = (),
    keep: Sequence[str] = (),
    label: str = "",
) -> TableLayout:
    """Match a table's columns to the inputs. Raises BadRequest where that would take a guess.

    `columns` names those that fill the one vector input, in the model's order. `label` names a
    column that holds the right answers, and so may feed no input.
    """
    check_width(len(table.names))
    return _Matcher(signature, table, label).match(tuple(columns), keep)


class _Matcher:
    def __init__(self, signature: Signature, table: TableHeader, label: str) -> None:
        self._signature, self._table = signature, table
        self._layout = TableLayout(table.names)
        self._vector = vector_input(signature)
        self._has = f"the {'file' if table.is_file else 'table'} has {_listed(table.names)}"
        self._by_folded: dict[str, list[int]] = {}
        for column, name in enumerate(table.names):
            self._by_folded.setdefault(folded(name), []).append(column)
        known = {name for spec in signature.inputs for name in (spec.name, *spec.columns)}
        self._spellings = Counter(map(folded, known))
        self._label = self._chosen(label, "label") if label else None

    def match(self, columns: tuple[str, ...], keep: Sequence[str]) -> TableLayout:
        layout, vector = self._layout, self._vector
        layout.id = self._find("id")
        option = "keep" if self._label is None else "by"
        layout.kept = list(dict.fromkeys(self._chosen(name, option) for name in keep))
        stated = () if columns == IN_ORDER else columns
        if stated and vector is None:
            raise BadRequest("only for a version whose one input is a vector of numbers", "columns")
        absent = []
        for spec in self._signature.inputs:
            if stated and spec is vector:
                self._fill(spec, [self._chosen(name, "columns") for name in stated])
            elif not spec.ignored and not self._feed_by_name(spec):
                absent.append(spec)
        missing = [spec for spec in absent if spec.required]
        if vector and missing:
            self._fill_by_position(vector, columns == IN_ORDER)
        elif missing:
            raise self._missing([spec.name for spec in missing])
        for feed in layout.feeds:
            if self._label in feed.columns:
                raise BadRequest(
                    f"the column {layout.listed([self._label])} would feed the input "
                    f"{feed.spec.name}, and a model must not see its labels; rename or choose "
                    "another column",
                    "label",
                )
        if self._table.is_file and layout.feeds and _OF_EXPORT.issubset(layout.names):
            at = layout.names.index("parameters")
            layout.parameters = None if at in layout.fed else at
        unused = self._unused()
        self._check_unused(unused, [spec for spec in absent if not spec.required])
        if absent and not layout.feeds:
            raise self._missing([spec.name for spec in absent])
        if unused:
            layout.notes.append(f"columns that are not used: {layout.listed(unused)}")
        return layout

    def _feed_by_name(self, spec: TensorSpec) -> bool:
        """Feed an input from the columns named for it or for its elements, if there are any."""
        if not self._table.headed:
            return False
        elements = [self._find(name) for name in spec.columns]
        found = [column for column in elements if column is not None]
        if found and len(found) == len(elements):
            feed = ColumnFeed(spec, found, True)
        elif (whole := self._find(spec.name)) is not None and not self._is_element(whole, spec):
            feed = ColumnFeed(spec, [whole], False)
        elif found:
            pairs = zip(spec.columns, elements, strict=True)
            raise self._missing([name for name, at in pairs if at is None], found)
        elif _fills(numbered := self._numbered(spec), spec):
            feed = ColumnFeed(spec, numbered, True)
        elif numbered and not spec.required:
            raise BadRequest(f"the columns {self._layout.listed(numbered)} cannot fill {spec}")
        else:
            return False
        self._layout.feeds.append(feed)
        return True

    def _is_element(self, column: int, spec: TensorSpec) -> bool:
        """Return whether a column with the vector's name is only one element, as x in x,y,z."""
        size, numeric = math.prod(spec.shape), self._table.numeric
        if spec is not self._vector or size <= 1:
            return False
        enough = sum(share > 0 for share in numeric) >= size
        return numeric[column] == 1 or (numeric[column] >= 0.5 and enough)

    def _fill_by_position(self, spec: TensorSpec, in_order: bool) -> None:
        """Fill the vector from the numeric columns, if their names do not suggest another order."""
        layout, names, numeric = self._layout, self._table.names, self._table.numeric
        taken = {layout.id, self._label, *layout.fed}
        free = [at for at, name in enumerate(names) if at not in taken and not is_index(name)]
        unkept = sorted({*free} - {*layout.kept})
        counting = self._table.headed and only_count([names[at] for at in free])
        numbers = [at for at in unkept if numeric[at] >= 0.5]
        doubtful = [at for at in unkept if numeric[at] > 0]
        choices = [numbers, doubtful]
        # Only its name can show that a kept column is a feature, and not an id.
        with_kept = [at for at in free if numeric[at] >= 0.5]
        if self._table.headed and only_count([names[at] for at in with_kept]):
            choices.append(with_kept)
        if counting:
            choices += [with_kept, free]
        chosen = next((each for each in choices if _fills(each, spec)), None)
        if chosen is None:
            raise self._unfilled(spec, numbers, len(with_kept))
        alone = len(free) == 1 and not spec.columns
        positional = counting or alone or not self._table.headed
        if not (in_order or positional or only_count([names[at] for at in chosen])):
            raise self._unordered(spec, chosen)
        self._fill(spec, chosen)
        layout.notes.append(f"{spec.name} is read from the columns {layout.listed(chosen)}")

    def _fill(self, spec: TensorSpec, columns: list[int]) -> None:
        if not _fills(columns, spec):
            raise BadRequest(f"{len(columns)} columns cannot fill {spec}", "columns")
        places = {folded(name): place for place, name in enumerate(spec.columns)}
        for place, column in enumerate(columns if self._table.headed else ()):
            name = self._table.names[column]
            if folded(name) in places and folded(name) != folded(spec.columns[place]):
                raise BadRequest(
                    f"{name[:40]} is out of place; the model's order is {_listed(spec.columns)}",
                    "columns",
                )
        self._layout.feeds.append(ColumnFeed(spec, columns, True))

    def _check_unused(self, unused: list[int], absent: list[TensorSpec]) -> None:
        """Refuse a column that seems meant to change the answer, and would not."""
        names = [self._table.names[column] for column in unused]
        drop = "keep it (--keep {})" if self._table.is_file else "drop it"
        for spec in absent:
            for wanted in (spec.name, *spec.columns):
                if near := near_match(wanted, names):
                    raise BadRequest(
                        f"the column {near[:80]} is not used, but is close to the optional input "
                        f"{wanted}; rename it or, if it is something else, "
                        + drop.format(shlex.quote(near[:256]))
                    )
        parameters = {folded(spec.name) for spec in self._signature.parameters}
        for name in names:
            if folded(name) in parameters:
                raise BadRequest(
                    f"the column {name} has the name of a parameter, which a column cannot set; "
                    f"give `parameters` for all rows, and {drop.format(shlex.quote(name))}"
                )

    def _missing(self, wanted: list[str], matched: Sequence[int] = ()) -> BadRequest:
        taken = {*matched, *self._layout.fed}
        others = [name for at, name in enumerate(self._table.names) if at not in taken]
        near = near_match(wanted[0], others)
        hint = f"; if {near[:80]} is {wanted[0]}, rename it" if near else ""
        return BadRequest(f"missing column: {_listed(wanted)}; {self._has}{hint}")

    def _unfilled(self, spec: TensorSpec, numbers: list[int], with_kept: int) -> BadRequest:
        count = math.prod(spec.shape)
        wanted = f"{count} numeric columns" if count > 0 else "numeric columns"
        wanted += f" ({_listed(spec.columns)})" if spec.columns else ""
        found = f"{len(numbers)} are numeric" + (" and not kept" * (with_kept > len(numbers)))
        remedy = ""
        if with_kept >= count > 0:
            remedy = f"; choose them in the model's order, with {self._option(['NAME', '…'])}"
        return BadRequest(
            f"missing column: {spec.name}, or {wanted} to fill it; {self._has}, "
            f"of which {found}{remedy}"
        )

    def _unordered(self, spec: TensorSpec, chosen: list[int]) -> BadRequest:
        names = [self._table.names[column] for column in chosen]
        spellable = len(names) <= _MAX_SPELLED_OUT and not re.search(r",|.{80}", "\n".join(names))
        if not spec.columns:
            return BadRequest(
                f"the version does not name the elements of {spec.name}, so the columns' order is "
                "unknown. State the model's order, here or as `columns` of that input in the "
                "version's signature. If the columns are in that order already: "
                f"{self._option(names if spellable else IN_ORDER)}"
            )
        near = [near_match(name, names) or "" for name in spec.columns] if spellable else []
        if sorted(near) == sorted(names):
            line = f"By their names, that is: {self._option(near)}"
        else:
            line = f"If they are in it already: {self._option(names if spellable else IN_ORDER)}"
        return BadRequest(
            f"missing column: {_listed(spec.columns)}; {self._has}. Rename the columns, or name "
            f"them in the model's order. {line}"
        )

    def _option(self, names: Sequence[str]) -> str:
        if self._table.is_file:
            return f"--columns {shlex.quote(','.join(names))}"
        return f"columns={list(names)}"

    def _unused(self) -> list[int]:
        used = {*self._layout.used}
        ignored = {folded(spec.name) for spec in self._signature.inputs if spec.ignored}
        return [
            column
            for column, name in enumerate(self._table.names)
            if column not in used and not is_index(name) and folded(name) not in ignored
        ]

    def _chosen(self, name: str, option: str) -> int:
        column = self._find(name)
        if column is None:
            raise BadRequest(f"no column {name[:256]!r}; {self._has}", option)
        return column

    def _find(self, name: str) -> int | None:
        """Find a column. An exact match wins, and is needed where two inputs' names are alike."""
        alike = self._by_folded.get(folded(name), [])
        found = [column for column in alike if self._table.names[column] == name]
        found = found or ([] if self._spellings[folded(name)] > 1 else alike)
        if len(found) > 1:
            raise BadRequest(f"{len(found)} columns are named {name[:256]!r}; rename all but one")
        return found[0] if found else None

    def _numbered(self, spec: TensorSpec) -> list[int]:
        """Find x_0, x_1 and so on (or x0, x.0, x[0], or from 1), in their numbers' order."""
        if not spec.shape:
            return []
        pattern = re.compile(rf"{re.escape(folded(spec.name))}[_\[]?([0-9]{{1,7}})\]?")
        found = sorted(
            (int(match[1]), column)
            for name, columns in self._by_folded.items()
            if name not in self._spellings and (match := pattern.fullmatch(name))
            for column in columns
        )
        numbers = [number for number, _ in found]
        first = min(numbers[0], 1) if numbers else 0
        if numbers == list(range(first, first + len(numbers))):
            return [column for _, column in found]
        if spec.required:
            return []
        listed = self._layout.listed(column for _, column in found)
        raise BadRequest(f"the columns {listed} cannot fill {spec}")


def _fills(columns: Sequence[int], spec: TensorSpec) -> bool:
    if not columns or not spec.shape:
        return False
    return spec.shape == (-1,) or (-1 not in spec.shape and len(columns) == math.prod(spec.shape))


def _listed(names: Sequence[str]) -> str:
    shown = [name[:40] for name in names if name]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:10], "…", shown[-1]]) or "none"
