"""Tests how files, folders and archives become a version's files."""

import io
import stat
import tarfile
import zipfile

import pytest

from batchline.core.config.runtime_kinds import runs_code
from batchline.core.config.version_config import parse_config
from batchline.core.errors import BatchlineError, TooLarge
from registry.sources import SourceLimits
from tests.registry.sources.prepared import prepared
from tests.support.models import write_files

LITTER = {".DS_Store": b"", ".git/HEAD": b"", "__MACOSX/._a.onnx": b"", "m/__pycache__/a.pyc": b""}


def pack(file, entries, link=None):
    if file.suffix == ".zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in entries.items():
                archive.writestr(name, data)
            if link:
                info = zipfile.ZipInfo("link")
                info.external_attr = stat.S_IFLNK << 16
                archive.writestr(info, "a.onnx")
        return file
    with tarfile.open(file, "w:gz") as archive:
        for name, data in entries.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        if link:
            info = tarfile.TarInfo("link")
            info.type, info.linkname = link, "a.onnx"
            archive.addfile(info)
    return file


@pytest.fixture(params=["model.zip", "model.tar.gz"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_folder_loses_its_wrapper_and_its_litter(tmp_path):
    write_files(tmp_path, {"m/a.onnx": b"1", "m/data/w": b"2"} | LITTER)
    assert prepared(tmp_path)[0] == {"a.onnx": b"1", "data/w": b"2"}


def test_several_files_stand_side_by_side(tmp_path):
    write_files(tmp_path, {"a/m.onnx": b"1", "b/w": b"2", "c/w": b"3"})
    assert prepared(tmp_path / "a/m.onnx", tmp_path / "b/w")[0] == {"m.onnx": b"1", "w": b"2"}
    with pytest.raises(BatchlineError, match="two files are named w"):
        prepared(tmp_path / "b/w", tmp_path / "c/w")
    with pytest.raises(BatchlineError, match="absent: no such file"):
        prepared(tmp_path / "absent")


def test_several_models_are_listed_and_one_can_be_chosen(tmp_path):
    write_files(tmp_path, {"a.onnx": b"", "old/b.pt2": b"", "c.json": '{"learner": {}}'})
    with pytest.raises(BatchlineError, match=r"several models: a.onnx, old/b.pt2, c.json"):
        prepared(tmp_path)
    assert (
        prepared(tmp_path, config={"runtime_options": {"file": "c.json"}})[1].runtime == "xgboost"
    )


def test_files_beside_model_py_are_its_own(tmp_path):
    write_files(tmp_path, {"model.py": "", "a.onnx": b"", "b.txt": "tree\nversion=v4"})
    assert prepared(tmp_path)[1].runtime is None


@pytest.mark.parametrize(
    ("file", "code"),
    [(f, True) for f in ("model.py", "a.pkl", "a.JOBLIB", "a.pt", "a.pt2", "saved_model.pb")]
    + [(f, False) for f in ("a.onnx", "a.skops", "a.ubj", "a.lgb")],
)
def test_what_counts_as_code(file, code):
    assert runs_code(parse_config(None), [file, "notes.txt"]) == code


@pytest.mark.parametrize("runtime", ["sklearn", "pytorch", "tensorflow", "mlflow"])
def test_a_harmless_suffix_does_not_hide_code(runtime):
    config = parse_config({"runtime": runtime, "runtime_options": {"file": "a.onnx"}})
    assert runs_code(config, ["a.onnx", "b.skops"])


def test_archive_is_unpacked(archive):
    pack(archive, {"./m/a.onnx": b"1", "m\\data\\w": b"2"} | LITTER)
    assert prepared(archive)[0] == {"a.onnx": b"1", "data/w": b"2"}


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{}/out", "..\\out", "C:\\out"])
def test_archive_cannot_write_outside(archive, tmp_path, name):
    pack(archive, {"a.onnx": b"", name.format(tmp_path): b"1"})
    with pytest.raises(BatchlineError, match="leads outside"):
        prepared(archive, scratch=tmp_path)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_archive_with_a_link_is_refused(archive, kind):
    with pytest.raises(BatchlineError, match="'link' is a link or a device"):
        prepared(pack(archive, {"a.onnx": b""}, link=kind))


def test_archive_is_held_to_the_limits(archive):
    pack(archive, {"a.onnx": bytes(60_000), "b": bytes(60_000), "c": b""})
    with pytest.raises(TooLarge, match="BATCHLINE_MAX_UNPACKED_BYTES"):
        prepared(archive, limits=SourceLimits(max_bytes=100_000))
    with pytest.raises(TooLarge, match="BATCHLINE_MAX_FILES"):
        prepared(archive, limits=SourceLimits(max_files=2))


def test_tar_with_a_huge_header_is_refused(tmp_path):
    with pytest.raises(BatchlineError, match="header larger"):
        prepared(pack(tmp_path / "a.tgz", {"a" * 2**21: b""}))


def test_archive_with_clashing_paths_is_refused(archive):
    with pytest.raises(BatchlineError, match="two entries claim"):
        prepared(pack(archive, {"a": b"", "a/b.onnx": b""}))


def test_damaged_archive_is_an_error_wherever_the_damage_is(archive):
    whole = pack(archive, {"a.onnx": bytes(range(256)), "b": b"text" * 50}).read_bytes()
    intact = prepared(archive)[0]
    for at in range(0, len(whole), 7):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            archive.write_bytes(damaged)
            try:
                files = prepared(archive)[0]
            except BatchlineError:
                continue
            assert files["a.onnx"] == intact["a.onnx"]
