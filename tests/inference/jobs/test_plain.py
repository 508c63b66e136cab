"""Files in gzip, and text in other encodings."""

import gzip

import pytest

from batchline.core.errors import BadRequest, TooLarge
from inference.jobs.options import read_options
from tests.inference.jobs.reading import read

TOWN = [{"name": "région", "datatype": "STRING", "shape": []}]
TEXTS = {"rows.csv": "région\r\nRhône €\r\n", "rows.jsonl": '{"région": "Rhône €"}\n'}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["", "cp1252", "utf-16", "UTF8"])
def test_gzip_and_encodings_give_the_same_rows(tmp_path, name, encoding):
    content = TEXTS[name].encode(encoding or "utf-8-sig")
    (plain := tmp_path / name).write_bytes(content)
    (zipped := tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
    for path in (plain, zipped):
        assert read(path, TOWN, encoding=encoding) == [{"région": "Rhône €"}]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("région\n".encode() + b"a\n" * 20_000 + b"\xf4\n", {}, "line 20002 is not .*`encoding`"),
        ("région\n".encode("cp1252"), {"encoding": "utf-16"}, "not utf-16 text; .*`encoding`"),
        (gzip.compress("région\na\n".encode())[:-4], {}, "cannot read the file as csv"),
    ],
    ids=["not UTF-8", "another encoding", "cut short"],
)
def test_text_that_cannot_be_read_says_why(tmp_path, content, options, cause):
    (path := tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(BadRequest, match=cause):
        read(path, TOWN, **options)


def test_gzip_unpacks_only_up_to_the_limit(tmp_path):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"a\n" * 1000))
    with pytest.raises(TooLarge, match="BATCHLINE_MAX_UNPACKED_BYTES"):
        read(path, TOWN, unpacked=1000)


@pytest.mark.parametrize("name", ["latin-99", "zlib", "punycode", "undefined", "a\0"])
def test_only_an_encoding_of_text_is_taken(name):
    with pytest.raises(BadRequest, match="encoding: unknown encoding"):
        read_options({"encoding": name})
