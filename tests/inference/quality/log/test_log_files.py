from datetime import timedelta

import numpy as np
import pyarrow as pa
from django.utils import timezone

from batchline.core.data.items import Block, Items
from batchline.core.errors import ModelError
from inference.quality.log import erasure, reader, writer
from inference.quality.log.entry import LogEntry
from tests.support.prediction_log import log_items


def rows_of(version, *columns, **options):
    return [row for table in reader.read(version, columns, **options) for row in table.to_pylist()]


def log(version, *names, **options):
    numbers = np.arange(len(names))
    inputs = {"x": np.stack([numbers, numbers], 1), "name": names}
    return log_items(version, inputs, {"x": numbers / 2}, **options)


def names_in(version, **options):
    return sorted(row["input.name"] for row in rows_of(version, "input.name", **options))


def stored_bytes(store):
    return b"".join(path.read_bytes() for path in store.rglob("*.parquet"))


def test_each_item_keeps_its_own_inputs_result_and_ids(version):
    now, x = timezone.now().timestamp(), np.arange(8, dtype="f4").reshape(4, 2)
    named = Block([3, 0], {"x": x[[3, 0]], "name": np.array(["d", "a"], object)}, {"k": 1})
    results = Items(4, [Block([2, 0, 3], {"x": np.array([2.5, 0.5, 3.5])})], {1: ModelError("no")})
    coalesced = LogEntry(["r1", "r2"], 4, [named, Block([1, 2], {"x": x[1:3]})], results, now)
    one = Items(2, [Block([1], {"x": np.array([9.0])})])
    partial = LogEntry(["r3"], 2, [Block([0, 1], {"x": x[:2]})], one, now, item_ids=["p", "q"])
    assert writer.write(version, [coalesced, partial]) == 5
    columns = "request_id", "id", "input.x", "input.name", "output.x", "error", "parameters"
    assert [tuple(row.values()) for row in rows_of(version, *columns)] == [
        ("r1", "0", [0, 1], "a", 0.5, None, '{"k":1}'),
        ("r1", "1", [2, 3], None, None, "no", None),
        ("r2", "0", [4, 5], None, 2.5, None, None),
        ("r2", "1", [6, 7], "d", 3.5, None, '{"k":1}'),
        ("r3", "q", [2, 3], None, 9.0, None, None),
    ]


def test_rows_are_chosen_by_period_source_and_id(version):
    now = timezone.now()
    log(version, "expired", at=now - timedelta(days=31))
    log(version, "old", at=now - timedelta(days=2))
    ids = log(version, "a", "b", item_ids=["p", "q"])
    log(version, "copy", source="shadow", request_ids=ids[:1])
    assert names_in(version) == ["a", "b", "old"]
    assert names_in(version, since=now - timedelta(days=1)) == ["a", "b"]
    assert names_in(version, until=now - timedelta(days=1)) == ["old"]
    assert names_in(version, request_ids=ids[:1], sources=reader.ALL) == ["a", "copy"]
    assert names_in(version, own=["q"]) == ["b"]
    assert names_in(version, request_ids=[]) == []


def test_a_reader_gets_each_row_once_while_files_are_merged(version):
    for name in "abc":
        log(version, name)
    tables = reader.read(version, ["input.name"])
    first = next(tables)
    listed = list(version.log_files.all())
    merged = pa.concat_tables(erasure.files.read_all(file.path) for file in listed)
    assert erasure.replace(listed, merged)
    assert pa.concat_tables([first, *tables])["input.name"].to_pylist() == ["a", "b", "c"]


def test_an_excluded_input_is_not_stored_even_in_an_error(version, store):
    log(version, "Quixote", "Zaphod", excluded=["name"], errors={1: ModelError("who is Zaphod?")})
    assert [row["error_code"] for row in rows_of(version)] == [None, "model_error"]
    assert b"Quixote" not in stored_bytes(store)
    assert b"Zaphod" not in stored_bytes(store)


def test_deletion_removes_the_bytes_and_rows_that_arrive_later(version, store):
    before = timezone.now()
    ids = log(version, "Quixote", "Zaphod", "Kept", item_ids=["p", "q", "r"])
    assert b"Quixote" in stored_bytes(store)
    assert erasure.erase(version.model, [ids[0], "q"]) == {"rows": 2}
    log(version, "Zaphod", item_ids=["q"], at=before)
    log(version, "Quixote", request_ids=ids[:1], source="shadow")
    log(version, "Used again", item_ids=["q"])
    assert names_in(version, sources=reader.ALL) == ["Kept", "Used again"]
    assert b"Quixote" not in stored_bytes(store)
    assert b"Zaphod" not in stored_bytes(store)


def test_a_version_is_deleted_with_its_log(version, store):
    log(version, "a")
    version.model.delete()
    assert not stored_bytes(store)
