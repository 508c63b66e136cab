import os
from pathlib import Path

import pytest

from batchline.client.downloading import download
from batchline.core.errors import Unavailable
from registry.local import LocalRegistry
from registry.models import Artifact
from tests.registry.frontends import Api, Refused

EXTRA = {"empty.txt": b"", "parts/é #1?.bin": os.urandom(2**20 + 1)}


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def files(ready, onnx_file, tmp_path, monkeypatch):
    """The files of m@1. The working folder is empty."""
    for name, data in EXTRA.items():
        (onnx_file.parent / name).parent.mkdir(exist_ok=True)
        (onnx_file.parent / name).write_bytes(data)
    ready()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return contents(onnx_file.parent)


def test_the_files_come_back_and_a_second_download_changes_nothing(cli, files):
    for _ in range(2):
        assert cli("version", "download", "m", "live") == "m-1\n"
        assert contents(Path("m-1")) == files
    assert [*Path().iterdir()] == [Path("m-1")]


def test_a_file_that_differs_is_replaced_only_when_asked(cli, files):
    own = {"model.onnx": b"mine", "notes.txt": b"mine"}
    for name, data in own.items():
        Path(name).write_bytes(data)
    with pytest.raises(Refused, match=r"model\.onnx: exists, and differs"):
        cli("version", "download", "m", 1, "-o", ".")
    assert contents(Path()) == own
    cli("version", "download", "m", 1, "-o", ".", "--overwrite")
    assert contents(Path()) == own | files


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda file: file.write_bytes(b"x"), "its digest differs"), (Path.unlink, "missing from")],
)
def test_a_damaged_file_is_named_and_nothing_is_written(cli, files, store, damage, cause):
    damage(next(store.glob("*/model.onnx")))
    with pytest.raises(Refused, match=rf"model\.onnx: {cause}"):
        cli("version", "download", "m", 1)
    assert [*Path().iterdir()] == []


def test_a_move_that_fails_undoes_the_others(cli, files):
    own = {"model.onnx": b"mine", "parts": b"a file, where the version has a folder"}
    for name, data in own.items():
        Path(name).write_bytes(data)
    with pytest.raises(Refused, match="cannot be written"):
        cli("version", "download", "m", 1, "-o", ".", "--overwrite")
    assert contents(Path()) == own


@pytest.mark.parametrize("path", ["../out.txt", "{tmp}/out.txt", "a\\..\\..\\out.txt"])
def test_a_listed_path_outside_the_folder_is_refused(cli, files, tmp_path, path):
    Artifact.objects.update(files=[{"path": path.format(tmp=tmp_path), "size": 0, "sha256": ""}])
    with pytest.raises(Refused, match="not a path in a folder"):
        cli("version", "download", "m", 1)


def test_a_file_starts_again_after_a_broken_connection(files, monkeypatch):
    class Breaking(LocalRegistry):
        breaks = [True]

        def read_file(self, *arguments):
            for block in super().read_file(*arguments):
                yield block
                if self.breaks and self.breaks.pop():
                    raise Unavailable("no answer")

    monkeypatch.setattr("time.sleep", lambda _: None)
    assert contents(download(Breaking(), "m@1")) == files


def test_the_api_gives_only_listed_files_and_only_to_those_who_manage_the_model(files, api):
    def get(caller, path):
        return caller.client.get("/api/v1/models/m/versions/1/file", {"path": path})

    assert {name: get(api, name).getvalue() for name in files} == files
    assert [get(api, name).status_code for name in ("../owner.json", "parts", "")] == [404] * 3
    others = Api("caller", scope="predict"), Api("other", models=["other"])
    assert [get(other, "model.onnx").status_code for other in others] == [403, 403]
