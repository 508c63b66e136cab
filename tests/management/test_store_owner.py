"""Two installations on one artifact store. The other one is this database under another uid."""

import os
import shutil
import time

import pytest

from registry.models import Artifact, Installation, ModelVersion
from tests.management.ways import Refused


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
