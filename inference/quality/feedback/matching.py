"""Finds the logged item that each label names. The labels are in memory, and the log streams by."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from django.db.models import Case, When

from batchline.core.data.tensors import Array
from inference.quality.log import reader
from inference.quality.log.schema import OUTPUT, own_ids
from registry.models import ModelVersion, RegisteredModel

# What the labelled items of all versions may take. The newest are kept.
MAX_MATCHED_BYTES = 256 * 2**20
# Each look-up first hashes all the labels, so it is made for many rows at once.
_BATCH_BYTES = 48 * 2**20
_PAGE_ROWS = 10_000
# An id alone names no item that came this long after its label, since callers use ids again.
_EARLY = np.timedelta64(1, "h")
_COLUMNS = ("request_id", "id", "client_id", "key", "index", "time", "source", "status")
_LABELS = pa.schema(
    {
        "pk": pa.int64(),
        "revision": pa.int64(),
        **dict.fromkeys(("request_id", "item_id", "key", "value"), pa.string()),
        # Only of a label that has no request id.
        "received": pa.timestamp("us", "UTC"),
    }
)


@dataclass
class Matches:
    """One version's labelled items, and its number of logged items in each hour since 1970.

    `rows` have the outputs that were asked for, `label` (an index into the labels), `item` (a
    number that a shadow's copy shares), `place` (one that it does not), `time`, `shadow` and `ok`.
    """

    rows: pa.Table | None = None
    logged: Counter[int] = field(default_factory=Counter)
    # How many labelled items there was no room for.
    left_out: int = 0


class Matcher:
    """Matches a model's labels to its versions' logs, and remembers which ones it has found.

    A label is ambiguous if it names several items of one version, and then counts for none. So is
    an id alone that is only an item's position, unless a single request of the model has such ids.
    """

    def __init__(self, model: RegisteredModel) -> None:
        # Oldest first, so that of several labels for one item the highest index wins.
        labels = pa.concat_tables(_pages(model))
        labels = labels.sort_by([("revision", "ascending"), ("pk", "ascending")])
        self.keys: Array = labels["pk"].to_numpy()
        self.values = labels["value"].combine_chunks().dictionary_encode()
        self.found = np.zeros(len(labels), bool)
        self.ambiguous = np.zeros(len(labels), bool)
        self._deadlines = labels["received"].to_numpy() + _EARLY
        self._by_position = np.zeros(len(labels), bool)
        # Some of the requests whose items have only their positions for ids.
        self._numbered: set[str] = set()
        self._room = MAX_MATCHED_BYTES
        self._rows_read = 0
        # The labels that give the same ids, by the names of those ids.
        self._ways: dict[tuple[str, ...], tuple[Array, pa.Array]] = {}
        given = {
            n: pc.not_equal(labels[n], "").to_numpy() for n in ("request_id", "item_id", "key")
        }
        for way in (("request_id", "item_id"), ("request_id",), ("item_id",), ("key", "item_id")):
            places = np.flatnonzero(np.all([has == (n in way) for n, has in given.items()], 0))
            if len(places):
                self._ways[way] = places, _joined(labels[name].take(places) for name in way)

    def match(self, version: ModelVersion, outputs: Sequence[str]) -> Matches:
        """Read a version's log. Pass the result to `settled` once every version has been read."""
        matches, parts = Matches(), []
        # The item that each label has named in this version.
        named = np.full(len(self.keys), -1)
        columns = [*_COLUMNS, *(OUTPUT + name for name in outputs)]
        for table in _batches(reader.read(version, columns, sources=reader.ALL, newest_first=True)):
            hours, counts = np.unique(hours_of(table["time"]), return_counts=True)
            matches.logged.update(dict(zip(hours.tolist(), counts.tolist(), strict=True)))
            rows = self._labelled(table, named)
            if len(self._numbered) < 2:
                numbered = pc.and_(pc.equal(table["index"], 0), pc.equal(own_ids(table), "0"))
                self._numbered.update(table["request_id"].filter(numbered).unique()[:2].to_pylist())
            fitting = min(len(rows), len(rows) * self._room // max(rows.nbytes, 1))
            if fitting < len(rows):
                matches.left_out += len(rows) - fitting
                rows, self._room = (
                    rows.sort_by([("time", "descending")]).take(np.arange(fitting)),
                    0,
                )
            self._room = max(self._room - rows.nbytes, 0)
            parts.append(rows)
        self.ambiguous |= self._by_position & (len(self._numbered) > 1)
        matches.rows = pa.concat_tables(parts) if parts else None
        return matches

    def settled(self, rows: pa.Table) -> pa.Table:
        """Return each item once, with its latest label that is not ambiguous."""
        labels, places = rows["label"].to_numpy(), rows["place"].to_numpy()
        order = np.flatnonzero(~self.ambiguous[labels])
        order = order[np.argsort(-labels[order], kind="stable")]
        return rows.take(order[np.unique(places[order], return_index=True)[1]])

    def _labelled(self, table: pa.Table, named: Array) -> pa.Table:
        """Return a row for each label that names a row of the table."""
        found = [(np.empty(0, np.int64),) * 2]
        for way, (places, names) in self._ways.items():
            own = table["id"] if "request_id" in way else own_ids(table)
            at = pc.index_in(_joined(own if n == "item_id" else table[n] for n in way), names)
            rows, labels = np.flatnonzero(at.is_valid()), places[at.drop_null().to_numpy()]
            if "request_id" not in way:
                in_time = table["time"].take(rows).to_numpy() <= self._deadlines[labels]
                rows, labels = rows[in_time], labels[in_time]
                positions = table["index"].take(rows).cast(pa.string())
                self._by_position[labels[pc.equal(own.take(rows), positions).to_numpy()]] = True
            found.append((rows, labels))
        rows, labels = (np.concatenate(each) for each in zip(*found, strict=True))
        items = _item_numbers(table.select(["request_id", "index"]).take(rows))
        self.found[labels] = True
        named[labels] = np.where(named[labels] < 0, items, named[labels])
        self.ambiguous[labels[named[labels] != items]] = True
        clear = ~self.ambiguous[labels]
        rows, first = rows[clear], self._rows_read
        self._rows_read += len(table)
        some = table.drop_columns(["request_id", "id", "client_id", "key", "index"]).take(rows)
        return pa.table(
            {
                "label": labels[clear],
                "item": items[clear],
                "place": first + rows,
                "time": some["time"],
                "shadow": pc.equal(some["source"], "shadow"),
                "ok": pc.equal(some["status"], "ok"),
                **{name: some[name] for name in some.column_names if name.startswith(OUTPUT)},
            }
        )


def hours_of(times: pa.ChunkedArray) -> Array:
    """Return the whole hours since 1970."""
    hours: Array = times.cast(pa.int64()).to_numpy() // 3_600_000_000
    return hours


def _pages(model: RegisteredModel) -> Iterator[pa.Table]:
    yield _LABELS.empty_table()
    timed = model.labels.annotate(received=Case(When(request_id="", then="received_at")))
    labels, last = timed.order_by("pk").values_list(*_LABELS.names), 0
    while page := list(labels.filter(pk__gt=last)[:_PAGE_ROWS]):
        yield pa.table([*map(list, zip(*page, strict=True))], schema=_LABELS)
        last = page[-1][0]


def _batches(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) >= _BATCH_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _joined(columns: Iterable[pa.ChunkedArray]) -> pa.Array:
    """Join ids. Only the last of them can hold a space."""
    return pc.binary_join_element_wise(*columns, " ").combine_chunks()


def _item_numbers(rows: pa.Table) -> Array:
    """Return a number from 0 to 2**63 that stands for each row's request id and index."""
    pairs = zip(rows["request_id"].to_pylist(), rows["index"].to_pylist(), strict=True)
    return np.fromiter(map(hash, pairs), np.int64, len(rows)) & (2**63 - 1)
