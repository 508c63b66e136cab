"""Tests the readers of a job's input formats."""

import gzip
import io
import json
import tarfile
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchline.codecs.files.folders import as_one_file
from batchline.core.data.limits import Limits
from batchline.core.errors import BadRequest, TooLarge
from tests.inference.jobs.reading import numbers_of, open_rows, read
from tests.support.models import tensor, write_files

VECTOR = [tensor("x", "FP32", [2])]
IMAGE = [tensor("image", "BYTES")]


def lines(tmp_path, *texts):
    (path := tmp_path / "rows.jsonl").write_bytes(b"\r\n".join(texts))
    return path


def parquet(tmp_path, **columns):
    pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet", row_group_size=3)
    return path


def ids(rows):
    return [id for chunk in rows.chunks for id in chunk.ids.to_pylist()]


def test_a_json_line_is_an_item_or_its_inputs(tmp_path):
    path = lines(
        tmp_path,
        b'\xef\xbb\xbf{"id": "a", "inputs": {"x": [1, 2]}, "parameters": {"k": 1}}',
        b"",
        b'{"X": [1, 2], "id": 7}',
        b"[1, 2]",
        b'{"z": 1}',
        b'{"x": [1,',
        b'{"x": "\xff"}',
        b'{"x": [%b1]}' % (b"1," * 100),
        b"[" * 90 + b"]" * 90,
        b'{"inputs": {"x": [1, 2]}, "paramters": {}}',
    )
    found = read(path, VECTOR, limits=Limits(max_body_bytes=200))
    assert found[:3] == [{"x": [1, 2]}] * 3
    causes = [
        "x: expected FP32 of shape [2], got nothing",
        "not valid JSON",
        "not UTF-8",
        "longer than",
        "nested",
        "paramters",
    ]
    assert all(cause in row for cause, row in zip(causes, found[3:], strict=True)), found
    assert ids(open_rows(path, VECTOR))[:3] == ["a", "7", None]
    (chunk,) = open_rows(path, VECTOR, parameters={"k": 0, "j": 2}).chunks
    assert [block.parameters for block in chunk.items.blocks] == [
        {"k": 1, "j": 2},
        {"k": 0, "j": 2},
    ]


def test_json_lines_from_a_data_frame_are_a_table(tmp_path):
    frame = pd.DataFrame({"a": [1, 3], "name": ["p", "q"], "b": [2.5, 4]})
    frame.to_json(path := tmp_path / "rows.jsonl", orient="records", lines=True)
    assert read(path, VECTOR) == [{"x": [1, 2.5]}, {"x": [3, 4]}]
    assert read(path, [tensor("A", "INT64")]) == [{"A": 1}, {"A": 3}]
    with pytest.raises(BadRequest, match="missing column: c"):
        open_rows(path, [tensor("c")])
    for indent in (0, 2):
        frame.to_json(path, orient="records", indent=indent)
        with pytest.raises(BadRequest, match="one JSON list"):
            open_rows(path, VECTOR)


def test_one_odd_json_line_does_not_fail_the_others(tmp_path):
    good = b'{"x": [1, 2], "note": "a"}'
    first, bad, last = read(lines(tmp_path, good, b'{"x": "oops"}', good), VECTOR)
    assert first == last == {"x": [1, 2]}
    assert bad == "x: expected FP32 of shape [2], got a string"
    found = read(lines(tmp_path, b'{"x": 5}', good), VECTOR, keep=("note",))
    assert found == ["x: expected shape [2], got []", {"x": [1, 2]}]


def test_a_key_that_few_json_lines_have_is_ignored_unless_it_is_a_slip(tmp_path):
    inputs = [tensor("price"), tensor("discount", default=0)]
    path = lines(
        tmp_path,
        b'{"price": 1, "discount": 2}',
        b'{"price": 1, "note": "a"}',
        b'{"inputs": {"price": 1}, "label": "a"}',
        b'{"price": 1, "discont": 2}',
        b'{"inputs": {"price": 1}, "discount": 2}',
    )
    first, second, third, slip, outside = read(path, inputs)
    assert first == {"price": 1, "discount": 2}
    assert second == third == {"price": 1, "discount": 0}
    assert slip == "discont: unknown name; did you mean discount?"
    assert outside.startswith("discount: unknown key")


def test_parameters_beside_a_json_lines_inputs_are_not_dropped(tmp_path):
    (chunk,) = open_rows(lines(tmp_path, b'{"x": [1, 2], "parameters": {"k": 1}}'), VECTOR).chunks
    assert chunk.items.blocks[0].parameters == {"k": 1}
    [error] = read(lines(tmp_path, b'{"x": [1, 2], "params": {"k": 1}}'), VECTOR)
    assert error == "params: unknown name; did you mean parameters?"


def test_the_nan_that_python_writes_is_a_missing_cell(tmp_path):
    path = lines(tmp_path, rb'{"sex": NaN, "mass": NaN, "note": "\\\" NaN"}')
    inputs = [tensor("sex", "STRING", nullable=True), tensor("mass", nullable=True)]
    [row] = read(path, [*inputs, tensor("note", "STRING")])
    assert np.isnan(row.pop("mass"))
    assert row == {"note": '\\" NaN'}


def test_a_json_line_with_more_keys_than_the_limit_fails_alone(tmp_path):
    wide = json.dumps({"x": 2} | {f"k{number}": 1 for number in range(70_000)})
    (path := tmp_path / "rows.jsonl").write_text(f'{{"x": 1}}\n{wide}\n')
    good, bad = read(path, [{"name": "x", "datatype": "FP32", "shape": []}])
    assert good == {"x": 1}
    assert "more than 65536 columns" in bad


def test_blank_json_lines_keep_their_numbers(tmp_path):
    assert numbers_of(open_rows(lines(tmp_path, b"[1, 2]", b"", b"[3, 4]"), VECTOR)) == [1, 3]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_gaps_and_booleans_read_the_same_in_every_format(tmp_path, suffix):
    frame = pd.DataFrame({"sex": ["m", None], "mass": [None, 2.5], "big one": [True, False]})
    frame["name"] = ["p", "q"]
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path)
    inputs = [tensor("sex", "STRING", nullable=True), tensor("mass", nullable=True)]
    inputs += [tensor("big_one", booleans=True), tensor("name", optional=True, ignored=True)]
    first, second = read(path, inputs)
    assert str(first) == "{'sex': 'm', 'mass': nan, 'big_one': 1.0}"
    assert second == {"mass": 2.5, "big_one": 0}
    with pytest.raises(BadRequest, match="missing column: land"):
        open_rows(path, [*inputs, tensor("land", "STRING", nullable=True)])


def test_parquet_columns_of_one_name_get_a_message(tmp_path):
    pq.write_table(pa.table([[1], [2]], ["a", "a"]), path := tmp_path / "rows.parquet")
    with pytest.raises(BadRequest, match="several columns are named 'a'"):
        open_rows(path, VECTOR, columns=("*",))


def test_parquet_lists_may_be_ragged_or_null(tmp_path):
    path = parquet(tmp_path, x=[[1, 2], [3, 4], [5, 6], [7], None, [8, None], [9, 10]])
    found = read(path, VECTOR)
    assert found[:3] + found[6:] == [{"x": [1, 2]}, {"x": [3, 4]}, {"x": [5, 6]}, {"x": [9, 10]}]
    assert found[3:6] == [
        "x: expected shape [2], got [1]",
        "x: column x is empty",
        "x: expected FP32 of shape [2], got null",
    ]
    assert read(path, [tensor("x", "INT8", [-1])])[3] == {"x": [7]}
    assert read(path, [tensor("x", "INT8", [2, 1])])[6] == {"x": [[9], [10]]}


def test_the_signature_decides_a_parquet_columns_type(tmp_path):
    path = parquet(
        tmp_path,
        big=[2**53 + 1, None],
        zip=pa.array([7, 8]),
        price=[Decimal("1.50"), Decimal("2.25")],
        kind=pa.array(["a", "a"]).dictionary_encode(),
        size=["3", "4"],
        image=[{"bytes": b"\0", "path": "a"}] * 2,
    )
    inputs = [tensor("big", "INT64", default=0), tensor("zip", "STRING"), tensor("price")]
    inputs += [tensor("kind", "STRING"), tensor("size", "UINT8"), *IMAGE]
    assert read(path, inputs) == [
        {"big": 2**53 + 1, "zip": "7", "price": 1.5, "kind": "a", "size": 3, "image": b"\0"},
        {"big": 0, "zip": "8", "price": 2.25, "kind": "a", "size": 4, "image": b"\0"},
    ]


def test_a_vector_keeps_large_integers_that_stand_beside_floats(tmp_path):
    frame = pd.DataFrame({"a": [2**53 + 1, 1], "b": [2.0, 0.5], "zip": ["01", "02"]}, index=[9, 4])
    frame.to_parquet(path := tmp_path / "rows.parquet")
    first, second = read(path, [tensor("x", "INT64", [2])])
    assert first == {"x": [2**53 + 1, 2]}
    assert "not a whole number" in second


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8")])
def test_npz_is_read_in_slices_however_its_arrays_lie(tmp_path, save, form):
    x = np.arange(10_000.0).reshape(-1, 2)
    save(path := tmp_path / "rows.npz", form(x), id=np.array([f"r{n}" for n in range(5000)]))
    assert [row["x"] for row in read(path, VECTOR)] == x.tolist()
    assert ids(open_rows(path, VECTOR))[-1] == "r4999"


def test_npz_is_never_unpickled_or_paired_by_guess(tmp_path):
    np.savez(path := tmp_path / "rows.npz", x=np.array([[1, 2]], object))
    with pytest.raises(BadRequest, match="object are not supported"):
        open_rows(path, VECTOR)
    np.savez(path, x=np.ones((3, 2)), id=np.arange(2))
    with pytest.raises(BadRequest, match="id: expected a first axis of 3"):
        open_rows(path, VECTOR)
    with pytest.raises(TooLarge, match="BATCHLINE_MAX_UNPACKED_BYTES"):
        open_rows(path, VECTOR, unpacked=100)


def test_a_folder_gives_its_images_by_path(tmp_path):
    files = {"b.png": b"B", "a/c.jpg": b"C", ".DS_Store": b"", "labels.csv": b"", "big": b"x" * 99}
    with as_one_file(write_files(tmp_path / "pictures", files)) as path:
        assert ids(open_rows(path, IMAGE)) == ["a/c.jpg", "b.png", "big"]
        *images, big = read(path, IMAGE, limits=Limits(max_body_bytes=50))
        assert images == [{"image": b"C"}, {"image": b"B"}]
        assert "larger than 50 bytes" in big
        with pytest.raises(BadRequest, match="image translator"):
            open_rows(path, VECTOR)


def test_a_folder_gives_its_recordings_and_not_their_subtitles_or_covers(tmp_path):
    files = {"b.MP3": b"B", "b.srt": b"", "a/c.wav": b"C", "a/Cover.JPG": b"", "d.amr": b"D"}
    with as_one_file(write_files(tmp_path / "calls", files)) as path:
        rows = open_rows(path, [tensor("audio", "BYTES")])
        assert ids(rows) == ["a/c.wav", "b.MP3", "d.amr"]
        assert rows.notes == ["files that are left out, since they are not recordings: 2"]


def test_no_file_of_a_folder_is_passed_over_in_silence(tmp_path):
    folder = write_files(tmp_path / "pictures", {"a.png": b"A"})
    (folder / "more").symlink_to(write_files(tmp_path / "elsewhere", {"b.png": b"B"}))
    (folder / "loop").symlink_to(folder)
    with as_one_file(folder) as path:
        assert ids(open_rows(path, IMAGE)) == ["a.png", "more/b.png"]
    (folder / "gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(BadRequest, match=r"gone\.png: No such file"), as_one_file(folder):
        pass


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tar: tar[:2048], "cut short or damaged"),
        (lambda tar: tar[:2100], "cut short or damaged"),
        (lambda tar: tar[:1024] + b"?" + tar[1025:], "cut short or damaged"),
        (lambda tar: gzip.compress(tar, 0).replace(b"image", b"other"), "CRC check failed"),
    ],
)
def test_a_damaged_tar_is_not_taken_for_a_shorter_one(tmp_path, damage, cause):
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as tar:
        for name in "abc":
            member = tarfile.TarInfo(f"{name}.png")
            member.size = 5
            tar.addfile(member, io.BytesIO(b"image"))
    (path := tmp_path / "pictures.tar").write_bytes(damage(whole.getvalue()))
    with pytest.raises(BadRequest, match=cause):
        open_rows(path, IMAGE)


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_a_damaged_file_in_a_zip_fails_alone_whatever_its_compression(tmp_path, method):
    if not (compression := getattr(zipfile, f"ZIP_{method}", None)):
        pytest.skip("zipfile reads Zstandard from Python 3.14")
    with zipfile.ZipFile(path := tmp_path / "pictures.zip", "w", compression) as archive:
        archive.writestr("a.png", b"first image" * 20)
        archive.writestr("b.png", b"second")
        size = archive.getinfo("a.png").compress_size
    whole = path.read_bytes()
    start = whole.index(b"a.png") + len("a.png")
    refused = 0
    for at in range(start, start + size):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        first, second = read(path, IMAGE)
        assert second == {"image": b"second"}
        assert first == {"image": b"first image" * 20} or "cannot unpack this file" in first
        refused += isinstance(first, str)
    assert refused > size / 2


def test_a_link_in_a_tar_is_not_followed(tmp_path):
    with tarfile.open(path := tmp_path / "pictures.tar.gz", "w:gz") as tar:
        link, file = tarfile.TarInfo("./link.png"), tarfile.TarInfo("./a.png")
        link.type, link.linkname, file.size = tarfile.SYMTYPE, "a.png", 1
        tar.addfile(link)
        tar.addfile(file, io.BytesIO(b"A"))
    assert read(path, IMAGE) == ["image: this is a link or a device, not a file", {"image": b"A"}]


@pytest.mark.parametrize("name", ["a.parquet", "a.npz", "a.zip", "a.tgz", "a.jsonl", "a.csv"])
def test_a_file_that_is_not_what_its_name_says_gets_a_message(tmp_path, name):
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\xff" * 20)
    (tmp_path / name).write_bytes(whole.getvalue()[:-30])
    with pytest.raises(BadRequest):
        read(tmp_path / name, IMAGE)
