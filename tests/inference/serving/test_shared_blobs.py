import os
import sys

import pytest

from batchline.store.queue.shared_blobs import Lender, borrow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lends tensors")


@pytest.fixture
def lender():
    lender = Lender()
    yield lender
    lender.close()


def test_a_loan_whose_file_went_to_another_tensor_gives_nothing(lender):
    loans = lender.lend({"first": memoryview(b"a" * 100)}, "default")
    first = loans["first"]
    assert borrow("first", first) == b"a" * 100
    lender.end(loans)
    loans = lender.lend({"other": memoryview(b"b" * 10)}, "default")
    assert loans["other"].descriptor == first.descriptor
    assert (borrow("first", first), borrow("other", loans["other"])) == (None, b"b" * 10)
    lender.end(loans)


def test_another_kind_of_file_under_the_same_number_is_not_read(lender, tmp_path):
    loans = lender.lend({"name": memoryview(b"data")}, "default")
    (tmp_path / "file").write_bytes(b"namedata")
    with (tmp_path / "file").open("rb") as file:
        assert borrow("name", loans["name"]._replace(descriptor=file.fileno())) is None
    lender.end(loans)


def test_files_are_bounded_and_closed(lender):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    lent = [lender.lend({f"n{n}": memoryview(b"x")}, "default") for n in range(300)]
    assert sum(map(len, lent)) == 256
    for loans in lent:
        lender.end(loans)
    lender.close()
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
