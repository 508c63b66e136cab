"""How a version's files reach the artifact store, and a worker."""

import errno
import os
import stat

import pytest

from batchline.core.errors import Conflict
from registry.artifacts import collection, version_files
from registry.artifacts.ownership import check_owner, claim_store
from registry.models import Artifact, Installation
from tests.support.models import write_files


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path, {"source/model.bin": "model", "source/data/words.txt": "words"})
    return tmp_path / "source"


def test_files_and_their_folders_are_synced_before_their_row(store, source, monkeypatch):
    synced = set()

    def fsync(fd):
        if not Artifact.objects.exists():
            synced.add(os.fstat(fd).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    folder = store / version_files.store_folder(source).uid
    assert {path.stat().st_ino for path in (store, folder, *folder.rglob("*"))} <= synced


def test_a_file_system_that_cannot_sync_a_folder_still_stores(store, source, monkeypatch):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert (store / version_files.store_folder(source).uid / "model.bin").read_text() == "model"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    from tests.support import seaweed

    if not seaweed.find_weed():
        pytest.skip(seaweed.MISSING)
    with seaweed.s3_bucket(tmp_path_factory.mktemp("bucket")) as made:
        yield made


@pytest.fixture
def in_bucket(bucket, settings, tmp_path):
    from batchline.settings import _storage

    url = bucket.url.replace("/artifacts", f"/{tmp_path.name}")
    settings.STORAGES = settings.STORAGES | {"default": _storage(url)}


@pytest.mark.heavy
@pytest.mark.servers
def test_a_download_needs_no_temporary_folder(in_bucket, source, monkeypatch):
    (source / "model.bin").write_bytes(content := os.urandom(20 * 2**20))
    artifact = version_files.store_folder(source)
    monkeypatch.setattr("tempfile.tempdir", str(source / "missing"))
    assert (version_files.local_folder(artifact) / "model.bin").read_bytes() == content


@pytest.mark.heavy
@pytest.mark.servers
def test_a_bucket_knows_its_owner(in_bucket, source):
    artifact = version_files.store_folder(source)
    Artifact.objects.all().delete()
    Installation.objects.update(uid="f" * 32)
    with pytest.raises(Conflict, match="belongs to another installation"):
        collection.collect()
    claim_store()
    assert check_owner() == {artifact.uid}
