"""Two installations on one artifact store. Most tests make the other by changing the uid."""

import os
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from registry.models import Artifact, Installation, ModelVersion
from tests.registry.frontends import Refused
from tests.support.models import scale_onnx


def age(store):
    for path in store.rglob("*"):
        os.utime(path, (time.time() - 2 * 86400,) * 2)


def leave(store, uid):
    (store / uid).mkdir()
    (store / uid / "file").write_text("12345")
    age(store)
    return store / uid


def become_another_installation():
    ModelVersion.objects.update(artifact=None)
    Artifact.objects.all().delete()
    Installation.objects.update(uid="f" * 32)


@pytest.mark.parametrize("claimed", [True, False], ids=["owned", "from before owners"])
def test_another_installation_neither_collects_nor_stores(
    ready, store, cli, api, onnx_file, claimed
):
    folder = store / ready().artifact.uid
    if not claimed:
        (store / "owner.json").unlink(missing_ok=True)
    age(store)
    before = set(store.rglob("*"))
    become_another_installation()
    with pytest.raises(Refused, match=r"another installation.*BATCHLINE_STORAGE_URL"):
        cli("collect")
    assert api("POST", "artifacts/collect", {}).status_code == 409
    with pytest.raises(Refused, match="another installation"):
        api.register("n", [onnx_file])
    assert set(store.rglob("*")) == before

    cli("claim")
    cli("collect")
    assert folder.exists()
    cli("claim", "--with-unknown-files")
    cli("collect")
    assert not folder.exists()


def test_claiming_a_store_from_before_owners_spares_what_may_be_another_s(ready, store, cli):
    own = store / ready().artifact.uid
    (store / "owner.json").unlink(missing_ok=True)
    others = leave(store, "a" * 32)
    cli("collect")
    left_by_a_crash = leave(store, "b" * 32)
    cli("collect")
    assert (own.exists(), others.exists(), left_by_a_crash.exists()) == (True, True, False)


def test_a_store_that_was_moved_keeps_its_owner(ready, store, cli, settings, tmp_path):
    ready()
    moved = shutil.move(store, tmp_path / "moved")
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": str(moved)}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    assert ready().number == 2


def test_another_installation_leaves_the_files_of_a_version_that_both_have(ready, store, cli):
    # As when a database was copied before stores had owners.
    folder = store / ready().artifact.uid
    Installation.objects.update(uid="f" * 32)
    cli("model", "delete", "m", "--yes")
    assert not Artifact.objects.exists()
    assert folder.exists()


TRY_TO_DELETE = """
from batchline.core.errors import Conflict
from registry.artifacts import collection, version_files
from registry.models import Artifact
for artifact in Artifact.objects.all():
    version_files.delete_if_unused(artifact)
try:
    collection.collect()
except Conflict as error:
    print(error)
"""


def test_a_copy_of_the_database_deletes_nothing_unless_the_store_came_with_it(make_stack, tmp_path):
    first = make_stack(start=False, BATCHLINE_DATABASE_URL="")
    files, model = first.home / "artifacts", scale_onnx(tmp_path / "model").parent
    store = (
        "import pathlib, registry.artifacts.version_files as files\n"
        f"files.store_folder(pathlib.Path('{model}'))"
    )
    first.migrate()
    first.python(store)
    clone = make_stack(start=False, BATCHLINE_DATABASE_URL="", BATCHLINE_STORAGE_URL=files)
    with closing(sqlite3.connect(first.home / "db.sqlite3")) as database:
        database.execute("VACUUM INTO ?", [str(clone.home / "db.sqlite3")])
    leave(files, "a" * 32)
    before = set(files.rglob("*"))
    assert "a copy or a restore" in clone.python(TRY_TO_DELETE)
    assert set(files.rglob("*")) == before

    restored = make_stack(start=False, BATCHLINE_DATABASE_URL="")
    shutil.copytree(first.home, restored.home, dirs_exist_ok=True)
    restored.python(TRY_TO_DELETE)
    assert [path.name for path in (restored.home / "artifacts").iterdir()] == ["owner.json"]
