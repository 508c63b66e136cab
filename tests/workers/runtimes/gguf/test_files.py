"""What is decided about a GGUF file before any server starts."""

import struct
import sys
from pathlib import Path

import gguf
import pytest

from batchline.core.config.runtime_kinds import choose_model, runs_code
from batchline.core.config.runtime_options import GgufOptions
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import InvalidConfig
from tests.support.inspected import loaded
from tests.support.tiny_gguf import CHATML, CONTEXT, tiny_gguf
from workers.environments.llama_server import provide_server
from workers.environments.steps import Steps
from workers.runtimes.gguf.header import Header, read_header
from workers.runtimes.gguf.runtime import server_flags
from workers.runtimes.gguf.server import LlamaServer

PARTS = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["M.GGUF", "mmproj-F16.gguf", "imatrix.gguf"], ("gguf", "M.GGUF")),
        (PARTS, ("gguf", PARTS[0])),
        (["config.json", "model.safetensors", "m.gguf"], ("transformers", "config.json")),
    ],
)
def test_the_model_is_found_and_needs_no_trust(files, chosen):
    assert choose_model(VersionConfig(), files) == chosen
    assert not runs_code(VersionConfig(), files)


def test_the_header_is_what_the_gguf_package_wrote(tmp_path):
    control = frozenset({"<|im_start|>", "<|im_end|>"})
    assert read_header(tiny_gguf(tmp_path / "m.gguf")) == Header(CONTEXT, 260, CHATML, control)


def test_an_added_token_is_a_control_token_if_it_is_a_marker_in_the_template(tmp_path):
    def edit(writer):
        writer.add_token_list(["<s>", "<think>", "<table>", "  ", "[]", "<|end|>"])
        writer.add_token_types([3, 4, 4, 4, 1, 1])

    file = tiny_gguf(tmp_path / "m.gguf", "<think>  []", edit=edit)
    assert read_header(file).control_tokens == {"<s>", "<think>", "<|end|>"}


def test_a_server_of_another_release_is_named(tmp_path):
    (old := tmp_path / "old").write_text("#!/bin/sh\necho 'error: invalid argument: --fit'; exit 1")
    old.chmod(0o700)
    with pytest.raises(InvalidConfig, match=r"old does not take the flags .*--fit.*LLAMA_SERVER"):
        LlamaServer([str(old)], "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this limit")
def test_a_load_that_takes_all_the_free_memory_is_ended(monkeypatch):
    monkeypatch.setattr("workers.runtimes.gguf.server.free_bytes", lambda _: 20 * 2**20)
    swelling = "import time; held = b'x' * 2**25; time.sleep(60)"
    with pytest.raises(InvalidConfig, match="took the 19 MiB that were free"):
        LlamaServer([sys.executable, "-c", swelling], "")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:1000], "cut short"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "keys of metadata"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "metadata is over"),
    ],
)
def test_a_damaged_header_is_refused_with_the_cause(tmp_path, damage, cause):
    file = tiny_gguf(tmp_path / "m.gguf")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InvalidConfig, match=rf"m\.gguf: .*{cause}"):
        loaded(file)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.MEAN), "an embedder.*safetensors"),
        (lambda writer: writer.add_causal_attention(False), "an embedder or a reranker"),
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.RANK), "it is a reranker"),
        (lambda writer: writer.add_type("adapter"), "no whole model.*adapter"),
    ],
)
def test_a_file_that_generates_no_text_is_refused(tmp_path, edit, cause):
    with pytest.raises(InvalidConfig, match=cause):
        loaded(tiny_gguf(tmp_path / "m.gguf", edit=edit))


def test_a_missing_part_is_named(tmp_path):
    tiny_gguf(tmp_path / "m.gguf", split_max_tensors=8)
    (tmp_path / PARTS[1]).unlink()
    with pytest.raises(InvalidConfig, match=f"{PARTS[1]} is missing"):
        loaded(tmp_path)


def test_the_server_gets_its_workers_device(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")

    def flags(device, **options):
        return " ".join(
            server_flags(Path("m"), Header(2048, 1, ""), GgufOptions(**options), device)
        )

    assert "--device CUDA1 --gpu-layers all" in flags("cuda:1")
    assert flags("cpu", threads=3).endswith("--threads 3 --device none")
    assert "--parallel 3 --ctx-size 6144" in flags("cpu", slots=3)
    with pytest.raises(InvalidConfig, match="context_tokens: the model's context has only 2,048"):
        flags("cpu", context_tokens=4096)


def test_a_machine_with_no_network_uses_the_server_that_it_has(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    settings.BATCHLINE_BUILD = False
    with pytest.raises(InvalidConfig, match=r"BATCHLINE_BUILD=0.*BATCHLINE_LLAMA_SERVER"):
        provide_server("cpu", Steps(pytest.fail))
    for name in ("llama-server", "own"):
        (tmp_path / name).touch(0o700)
    assert provide_server("cpu", Steps(pytest.fail)) == str(tmp_path / "llama-server")
    settings.BATCHLINE_LLAMA_SERVER = str(tmp_path / "own")
    assert provide_server("cpu", Steps(pytest.fail)) == str(tmp_path / "own")
    (tmp_path / "own").unlink()
    with pytest.raises(InvalidConfig, match="own is not a program"):
        provide_server("cpu", Steps(pytest.fail))
