"""Tests the download of `hf:` sources."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from batchline.core.config.version_config import VersionConfig, parse_config
from batchline.core.errors import BatchlineError, Forbidden
from batchline.core.urls import check_url
from registry.sources import prepare
from registry.sources.hub import needed_files
from registry.sources.hub_guard import check_target

COMMIT = "c0ffee" + "0" * 34
SMALL = ["config.json", "tokenizer.json", "vocab.txt"]
ONNX = ["onnx/model.onnx", "onnx/model.onnx_data"]


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub, which records the paths that it is asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            if server.redirects(self):
                self.send_response(302)
                self.send_header("Location", f"{server.storage}/stored{self.path}")
                self.send_header("X-Linked-Etag", f'"{len(self.path)}"')
                self.send_header("X-Linked-Size", "7")
                self.send_header("X-Repo-Commit", COMMIT)
                self.end_headers()
                return
            siblings = [{"rfilename": name} for name in server.names]
            info = {"id": "org/repo", "sha": COMMIT, "siblings": siblings}
            body = server.contents.get(self.path.rpartition("/")[2], b"weights")
            if self.path.startswith("/api/"):
                body = json.dumps(info).encode()
            # As on the hub, anyone may list a gated repository's files.
            refused = server.gated if "/resolve/" in self.path else None
            self.send_response(refused or 200)
            if refused:
                self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{len(self.path)}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    hub_url = constants.ENDPOINT
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        # This same server, under a name that makes it another host.
        server.storage = f"http://localhost:{server.server_port}"
        server.redirects = lambda _: False
        server.names = [*ONNX, "onnx/model_int8.onnx", "README.md", "../escape.json"]
        server.contents, server.gated = {}, None
        # The client reads HF_ENDPOINT into both of these as it is imported.
        for name in ("ENDPOINT", "HUGGINGFACE_CO_URL_TEMPLATE"):
            moved = getattr(constants, name).replace(hub_url, server.url)
            monkeypatch.setattr(constants, name, moved)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_allowed_repository_is_fetched_at_its_commit(hub):
    with prepare("hf:org/repo@v1", VersionConfig(), allowed_urls=[f"{hub.url}/org"]) as prepared:
        assert prepared.label == f"hf:org/repo@{COMMIT}"
        assert (prepared.folder / ONNX[1]).read_bytes() == b"weights"
    assert hub.paths[0].startswith("/api/models/org/repo/revision/v1")
    fetched = {path for path in hub.paths if "/resolve/" in path}
    assert fetched == {f"/org/repo/resolve/{COMMIT}/{name}" for name in ONNX}


@pytest.mark.parametrize(
    "source",
    ["hf:other/repo", "hf:org2/repo", "hf:org/../x", "hf:org/repo@../..", "{}/org/a", "/tmp"],
)
def test_anything_else_is_refused_without_a_request(hub, source):
    allowed = [f"{hub.url}/org"]
    with (
        pytest.raises(BatchlineError),
        prepare(source.format(hub.url), VersionConfig(), allowed_urls=allowed),
    ):
        pass
    assert hub.paths == []


@pytest.mark.parametrize("start", ["/api/", "/org/repo/resolve/"])
def test_a_redirect_to_an_address_that_is_not_allowed_is_not_followed(hub, start):
    hub.redirects = lambda request: request.path.startswith(start)
    with (
        pytest.raises(Forbidden, match=f"{hub.storage}/stored.*BATCHLINE_ALLOWED_URLS"),
        prepare("hf:org/repo", VersionConfig(), allowed_urls=[f"{hub.url}/org"]),
    ):
        pass
    assert not [path for path in hub.paths if path.startswith("/stored")]


def test_a_redirect_to_allowed_storage_is_followed(hub):
    hub.redirects = lambda request: request.path.startswith("/org/repo/resolve/")
    allowed = [f"{hub.url}/org", f"{hub.storage}/stored"]
    with prepare("hf:org/repo", VersionConfig(), allowed_urls=allowed) as prepared:
        assert (prepared.folder / ONNX[1]).read_bytes() == b"weights"
    assert hub.paths[-1].startswith("/stored")


def fetched(hub):
    with prepare("hf:org/repo", VersionConfig(), allowed_urls=[f"{hub.url}/org"]) as prepared:
        return sorted(file.name for file in prepared.folder.iterdir())


@pytest.mark.parametrize("status", [401, 403])
def test_gated_repository_says_where_to_ask_for_access(hub, status):
    hub.gated = status
    with pytest.raises(BatchlineError, match=f"is gated; ask for access at {hub.url}/org/repo"):
        fetched(hub)


def test_shards_are_those_that_the_index_lists(hub):
    index = "model.safetensors.index.json"
    shards = ["head.safetensors", "model-00001-of-00001.safetensors"]
    hub.names = ["config.json", *shards, index, "model-00001-of-00002.safetensors"]
    hub.contents[index] = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    assert fetched(hub) == hub.names[:-1]
    assert not [path for path in hub.paths if "of-00002" in path]
    hub.names.remove("head.safetensors")
    with pytest.raises(BatchlineError, match=r"lists 'head\.safetensors', which is not beside it"):
        fetched(hub)


@pytest.mark.parametrize("base", [["config.json", "model.safetensors"], []])
def test_adapter_is_refused_by_name_before_any_download(hub, base):
    hub.names = [*base, "adapter_config.json", "adapter_model.safetensors"]
    with pytest.raises(BatchlineError, match=r"adapter_config\.json: .*merge_and_unload"):
        fetched(hub)
    assert not [path for path in hub.paths if "/resolve/" in path]


QUANTIZED = [
    "README.md",
    "config.json",
    "chat-Q4_K_M.gguf",
    "chat.q4_k.gguf",
    "chat-UD-Q4_K_M.gguf",
    "Q8_0/chat-Q8_0-00001-of-00002.gguf",
    "Q8_0/chat-Q8_0-00002-of-00002.gguf",
    "mmproj-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("choice", "config", "files"),
    [
        (":q4_k_m", None, QUANTIZED[2:3]),
        (":Q4_K", None, QUANTIZED[3:4]),
        (":Q8_0@v1", None, QUANTIZED[5:7]),
        (":chat-UD-Q4_K_M.gguf", None, QUANTIZED[4:5]),
        ("", {"runtime_options": {"file": QUANTIZED[5]}}, QUANTIZED[5:7]),
    ],
)
def test_only_the_chosen_quantization_is_downloaded(hub, choice, config, files):
    hub.names = QUANTIZED
    source, allowed = f"hf:org/repo{choice}", [f"{hub.url}/org"]
    with prepare(source, parse_config(config), allowed_urls=allowed) as prepared:
        assert prepared.label == f"{source.removesuffix('@v1')}@{COMMIT}"
        assert all((prepared.folder / name).read_bytes() == b"weights" for name in files)
    assert {path.partition(f"{COMMIT}/")[2] for path in hub.paths[1:]} == set(files)


@pytest.mark.parametrize("choice", [None, "Q5_K"])
def test_quantizations_are_listed_until_one_is_chosen(choice):
    listed = "hf:org/repo:Q4_K_M, from Q4_K_M, Q4_K, UD-Q4_K_M, Q8_0$"
    with pytest.raises(BatchlineError, match=listed):
        needed_files(QUANTIZED, VersionConfig(), pytest.fail, choice)


def test_a_lone_gguf_is_taken_unless_the_repository_has_another_format():
    assert needed_files(QUANTIZED[:3], VersionConfig(), pytest.fail) == QUANTIZED[2:3]
    names = [*QUANTIZED[:3], "model.safetensors"]
    assert needed_files(names, VersionConfig(), pytest.fail) == ["config.json", "model.safetensors"]
    assert needed_files(names, VersionConfig(), pytest.fail, "Q4_K_M") == QUANTIZED[2:3]


def test_only_hugging_faces_own_storage_comes_with_its_hub():
    hub, storage = "https://huggingface.co", "https://cas-bridge.xethub.hf.co/a?Signature=b"
    check_target(storage, hub, [])
    for url, endpoint in [
        (storage, "https://mirror.example.com"),
        (storage.replace("https", "http"), hub),
        ("https://nothf.co/a", hub),
        ("https://a.hf.co@example.com/a", hub),
    ]:
        with pytest.raises(Forbidden) as refusal:
            check_target(url, endpoint, [])
        assert "Signature" not in str(refusal.value)


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (None, ["model.safetensors", "2_Dense/model.safetensors"]),
        ({"runtime": "onnx"}, ONNX),
        ({"runtime_options": {"file": "onnx/model_int8.onnx"}}, ["onnx/model_int8.onnx"]),
    ],
)
def test_only_one_format_is_needed(config, weights):
    others = [
        "pytorch_model.bin",
        "tf_model.h5",
        "model.py",
        "openvino/x.json",
        "model.fp16.safetensors",
    ]
    small = [*SMALL, "1_Pooling/config.json"]
    names = [*small, *ONNX, *others, "onnx/model_int8.onnx"]
    names += ["model.safetensors", "2_Dense/model.safetensors"]
    assert needed_files(names, parse_config(config), pytest.fail) == sorted(small + weights)


def test_repository_with_only_pickled_weights_says_so():
    with pytest.raises(BatchlineError, match="safetensors"):
        needed_files([*SMALL, "pytorch_model.bin"], VersionConfig(), pytest.fail)


@pytest.mark.parametrize(
    "url", ["https://a.test/m", "https://A.test:443/m/", "HTTPS://a.test/m/x?to=/../y#z"]
)
def test_url_under_an_allowed_one_passes(url):
    check_url(url, ["nonsense", "https://a.test/m/"])


@pytest.mark.parametrize(
    "url",
    [
        "http://a.test/m",
        "https://a.test:444/m",
        "https://a.test:0/m",
        "https://a.test.b.test/m",
        "https://a.test@b.test/m",
        "https://b.test\\@a.test/m",
        "https://a.test/models",
        "https://a.test/",
        "https://a.test/m/../x",
        "https://a.test/m/%2e%2E/x",
        "https://a.test/m/..;/x",
        "https://a.test/m/..%2fx",
        "https://a.test/m/%252e%252e/x",
        "https://a.test/m/.\t./x",
        "https://a.test:port/m",
        "https://[a.test/m",
        "a.test/m",
        "",
    ],
)
def test_any_other_url_is_forbidden(url):
    with pytest.raises(Forbidden, match="BATCHLINE_ALLOWED_URLS"):
        check_url(url, ["", "a.test", "https://a.test/m"])
