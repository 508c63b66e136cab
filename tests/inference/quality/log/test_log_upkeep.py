import os
import shutil
import threading
from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from batchline.core.data.items import Block, Items
from inference.models import LogErasure, LogFile
from inference.quality.log import buffer, erasure, files, upkeep, writer
from inference.quality.log.entry import LogEntry
from inference.quality.log.status import status
from registry.artifacts.collection import collect
from registry.artifacts.ownership import claim_store
from registry.models import Installation
from registry.versions.edits import changed_config
from tests.inference.quality.log.test_log_files import log, names_in, rows_of, stored_bytes


def age(store):
    for path in store.rglob("*.parquet"):
        os.utime(path, (1e9, 1e9))


def entry(*ids, **fields):
    indexes = list(range(len(ids)))
    inputs = [Block(indexes, {"x": np.zeros((len(ids), 2), "f4")})]
    results = Items(len(ids), [Block(indexes, {"x": np.zeros(len(ids))})])
    return LogEntry(ids, len(ids), inputs, results, timezone.now().timestamp(), **fields)


@pytest.fixture
def held(monkeypatch):
    """A buffer that writes only when it is flushed."""
    for loop in ("_keep_writing", "_keep_collecting"):
        monkeypatch.setattr(buffer.LogBuffer, loop, lambda _: None)
    return buffer.LogBuffer()


def test_small_files_are_merged_and_rows_can_still_be_deleted(version, store, monkeypatch):
    monkeypatch.setattr(upkeep, "MERGED_AT_ONCE", 3)
    for number in range(9):
        log(version, f"name{number}", item_ids=[str(number)])
        upkeep.tend()
    upkeep.tend()
    assert len(list(store.rglob("*.parquet"))) == LogFile.objects.count() == 1
    assert erasure.erase(version.model, ["4"]) == {"rows": 1}
    assert names_in(version) == [f"name{number}" for number in range(9) if number != 4]


def test_upkeep_leaves_a_deletion_to_its_caller_unless_it_was_interrupted(
    version, store, monkeypatch
):
    log(version, "Quixote", item_ids=["q"], at=timezone.now() - timedelta(hours=1))
    with monkeypatch.context() as patch:
        patch.setattr(erasure, "catch_up", lambda: 0)
        erasure.erase(version.model, ["q"])
    upkeep.tend()
    assert b"Quixote" in stored_bytes(store)
    LogErasure.objects.update(created_at=timezone.now() - timedelta(minutes=2))
    LogErasure.objects.create(model="other", digests={})
    upkeep.tend()
    assert b"Quixote" not in stored_bytes(store)


def test_expired_rows_leave_the_store_by_the_keep_days_of_now(version, store):
    for name, days in (("Quixote", 9), ("Kept", 1), ("Zaphod", 8)):
        log(version, name, at=timezone.now() - timedelta(days))
    two = list(LogFile.objects.order_by("pk")[:2])
    upkeep._merge(two)
    version.config = changed_config(version.config, {"log": {"keep_days": 7}})
    version.save(update_fields=["config_json"])
    upkeep.tend()
    assert [files.read_all(f.path)["input.name"].to_pylist() for f in LogFile.objects.all()] == [
        ["Kept"]
    ]
    assert len(list(store.rglob("*.parquet"))) == 1


def test_a_backup_whose_store_is_newer_than_its_database_loses_and_repeats_nothing(version, store):
    log(version, "a")
    log(version, "b")
    backed_up, first = list(LogFile.objects.order_by("pk")), next(store.rglob("*.parquet"))
    shutil.copy(first, store / "copy")
    log(version, "c")
    upkeep._merge(list(LogFile.objects.all()))
    shutil.move(store / "copy", first)
    first.with_name("cut-short.parquet").write_bytes(b"PAR1")
    LogFile.objects.all().delete()
    LogFile.objects.bulk_create(backed_up)
    age(store)
    upkeep.repair()
    assert names_in(version) == ["a", "b", "c"]
    assert len(list(store.rglob("*.parquet"))) == LogFile.objects.count() == 2


def test_collection_takes_only_the_logs_of_versions_that_were_ours(version, store):
    log(version, "a")
    folder = store / "log" / version.uid
    shutil.copytree(folder, folder.with_name("a" * 32))
    claim_store()
    shutil.copytree(folder, folder.with_name("b" * 32))
    age(store)
    assert [each["folder"] for each in collect()["artifacts"]] == ["log/" + "b" * 32]
    upkeep.repair()
    assert {path.name for path in folder.parent.iterdir()} == {version.uid, "a" * 32}


def test_another_installation_removes_nothing(version, store):
    log(version, "Quixote", at=timezone.now() - timedelta(99))
    claim_store()
    Installation.objects.update(uid="other")
    upkeep.tend()
    assert b"Quixote" in stored_bytes(store)


def test_rows_that_are_deleted_in_a_buffer_never_arrive(version, held):
    held.add(version.uid, "m@1", entry("gone", "kept"))
    erasure.erase(version.model, ["gone"])
    held.flush()
    assert rows_of(version, "request_id") == [{"request_id": "kept"}]


def test_a_share_of_the_requests_is_logged(version, held):
    held.add(version.uid, "m@1", entry(*map(str, range(2000)), percent=10))
    held.flush()
    assert 150 < len(rows_of(version, "id")) < 250


def test_items_are_dropped_and_counted_when_the_store_fails(version, held, store):
    store.mkdir()
    (store / "log").write_text("not a folder")
    held.add(version.uid, "m@1", entry("a", "b"))
    held.flush()
    (store / "log").unlink()
    held.add(version.uid, "m@1", entry("c"))
    held.flush()
    (shown,) = status(version.model)["versions"]
    assert (shown["rows"], shown["dropped"]) == (1, 2)


def test_a_store_that_hangs_holds_up_no_caller_and_fills_no_memory(
    version, held, settings, monkeypatch
):
    began, answers = threading.Event(), threading.Event()
    write = writer.write
    monkeypatch.setattr(writer, "write", lambda *a: (began.set(), answers.wait(), write(*a))[2])
    settings.BATCHLINE_LOG_BUFFER_BYTES = 5000
    held.add(version.uid, "m@1", entry("first"))
    flushing = threading.Thread(target=held.flush)
    flushing.start()
    assert began.wait(30)
    for number in range(100):
        held.add(version.uid, "m@1", entry(str(number)))
    answers.set()
    flushing.join()
    held.flush()
    (shown,) = status(version.model)["versions"]
    assert 1 < shown["rows"] < 10
    assert shown["rows"] + shown["dropped"] == 101


@pytest.mark.parametrize("step", ["deletion", "merge"])
def test_a_file_that_is_cut_short_holds_up_nothing(version, store, monkeypatch, step):
    monkeypatch.setattr(upkeep, "MERGED_AT_ONCE", 3)
    log(version, "Quixote", item_ids=["q"])
    path = next(store.rglob("*.parquet"))
    path.write_bytes(path.read_bytes()[:-20])
    log(version, "a")
    log(version, "b")
    assert names_in(version) == ["a", "b"]
    erasure.erase(version.model, ["q"]) if step == "deletion" else upkeep.tend()
    assert b"Quixote" not in stored_bytes(store)
    assert names_in(version) == ["a", "b"]


def test_rows_that_arrive_after_the_log_is_turned_off_expire_with_the_others(version, held):
    version.config = changed_config(version.config, {"log": {"keep_days": 2}})
    version.save(update_fields=["config_json"])
    log(version, "a")
    held.add(version.uid, "m@1", entry("late"))
    version.config = changed_config(version.config, {"log": None})
    version.save(update_fields=["config_json"])
    held.flush()
    assert [file.keep.days for file in LogFile.objects.all()] == [2, 2]


def test_a_v2_id_that_is_too_long_to_keep_still_deletes_its_rows(version):
    log(version, "a", client_ids=["x" * 300])
    assert erasure.erase(version.model, ["x" * 300]) == {"rows": 1}
