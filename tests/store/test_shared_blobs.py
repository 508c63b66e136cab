import os
import sys

import pytest

from batchline.store.queue.shared_blobs import SharedBlobPool, read_shared_blob

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lends tensors")


@pytest.fixture
def blob_pool():
    blob_pool = SharedBlobPool()
    yield blob_pool
    blob_pool.close()


def test_a_shared_blob_whose_file_went_to_another_tensor_gives_nothing(blob_pool):
    shared_blobs = blob_pool.share({"first": memoryview(b"a" * 100)}, "default")
    first = shared_blobs["first"]
    assert read_shared_blob("first", first) == b"a" * 100
    blob_pool.end(shared_blobs)
    shared_blobs = blob_pool.share({"other": memoryview(b"b" * 10)}, "default")
    assert shared_blobs["other"].descriptor == first.descriptor
    assert (read_shared_blob("first", first), read_shared_blob("other", shared_blobs["other"])) == (
        None,
        b"b" * 10,
    )
    blob_pool.end(shared_blobs)


def test_another_kind_of_file_under_the_same_number_is_not_read(blob_pool, tmp_path):
    shared_blobs = blob_pool.share({"name": memoryview(b"data")}, "default")
    (tmp_path / "file").write_bytes(b"namedata")
    with (tmp_path / "file").open("rb") as file:
        assert (
            read_shared_blob("name", shared_blobs["name"]._replace(descriptor=file.fileno()))
            is None
        )
    blob_pool.end(shared_blobs)


def test_files_are_bounded_and_closed(blob_pool):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    shared = [blob_pool.share({f"n{n}": memoryview(b"x")}, "default") for n in range(300)]
    assert sum(map(len, shared)) == 256
    for shared_blobs in shared:
        blob_pool.end(shared_blobs)
    blob_pool.close()
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
