"""PyTorch and transformers versions, converted and held to their own library's answers."""

import base64

import numpy as np
import pytest

from tests.support.models import tensor
from tests.workers.optimization.converters.encoders.converted import (
    Converting,
    answers,
    assert_alike,
    column,
)
from workers.optimization.interface import Unfit

pytestmark = pytest.mark.heavy

TEXTS = [{"text": text} for text in ("a", "Big cats nap in New York.", "so " * 30)]
IDS = [{"ids": ids} for ids in ([1, 2, 3], [4], [5, 6, 7, 8, 9])]
X = np.random.default_rng(0).random((5, 4), np.float32)


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def tiny():
    from tests.support import tiny_transformers

    return tiny_transformers


def saved(torch, folder, module, arguments, shapes):
    (folder / "model").mkdir()
    program = torch.export.export(module.eval(), arguments, dynamic_shapes=shapes)
    torch.export.save(program, folder / "model" / "net.pt2")
    return folder / "model"


def assert_exact(converting, name, rows):
    """The candidate answers the rows and the probes as the original does, together and alone."""
    rows = [*rows, *converting.probes]
    expected, executor = answers(converting.executor, rows), converting.write(name).executor()
    assert_alike(expected, answers(executor, rows))
    assert_alike(expected, [answers(executor, [row])[0] for row in rows])
    return executor


@pytest.mark.small
def test_classifier_keeps_its_batch_and_its_length_open(tiny, tmp_path):
    import transformers

    folder = tiny.tiny_bert(tmp_path / "model")
    converting = Converting(folder, TEXTS, tmp_path)
    executor = assert_exact(converting, "onnx", TEXTS)
    library = transformers.pipeline("text-classification", str(folder))
    expected = [found["score"] for found in library([row["text"] for row in TEXTS])]
    for served in (executor, assert_exact(converting, "onnx-per-item", TEXTS)):
        np.testing.assert_allclose(column(answers(served, TEXTS), "scores")[:, 0], expected, 1e-4)
    assert not list((tmp_path / "onnx").glob("*.safetensors"))
    converting.write("onnx-int8")
    assert converting.why_unfit("compiled") == "CUDA graphs need a GPU"


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("RobertaForTokenClassification", None),
        ("BertModel", {"translator": {"name": "text-embedding", "options": {"pooling": "mean"}}}),
    ],
)
def test_outputs_for_each_token_follow_its_length(tiny, tmp_path, kind, config):
    converting = Converting(tiny.tiny_bert(tmp_path / "model", kind), TEXTS, tmp_path, config)
    assert_exact(converting, "onnx", TEXTS)


def test_image_model_of_one_size_takes_images_of_any(tiny, tmp_path):
    rows = [{"image": {"b64": base64.b64encode(tiny.noise_png(40, 50)).decode()}}]
    converting = Converting(tiny.tiny_vit(tmp_path / "model"), rows, tmp_path)
    assert len(converting.probes) > 1
    assert_exact(converting, "onnx", rows)


def test_half_precision_is_offered_only_to_a_cpu_that_has_it(tiny, tmp_path, monkeypatch):
    from workers.optimization.converters.encoders import torch_candidates

    monkeypatch.setattr(torch_candidates, "_CPU_LISTING", listing := tmp_path / "cpuinfo")
    listing.write_text("flags : avx2 avx512_bf16 fma\n")
    converting = Converting(tiny.tiny_bert(tmp_path / "model"), TEXTS, tmp_path)
    assert "lists no FP16 instructions" in converting.why_unfit("fp16")
    halved = converting.write("bf16")
    assert halved.config.runtime_options == {"precision": "bf16"}
    assert converting.candidates["bf16"].lossy


def test_gpu_candidate_stores_a_bounded_set_of_shapes(tiny, tmp_path):
    config = {"batching": {"max_items": 6}}
    converting = Converting(tiny.tiny_bert(tmp_path / "model"), TEXTS, tmp_path, config, "cuda:0")
    shapes = converting.write("compiled").config.runtime_options["cuda_graphs"]
    assert shapes == [[items, length] for items in (1, 2, 4, 6) for length in (16, 32, 64, 96)]


def test_generating_model_is_not_converted(tiny, tmp_path):
    folder = tiny.tiny_bert(tmp_path / "model", "BertLMHeadModel", is_decoder=True)
    with pytest.raises(Unfit, match="it generates text"):
        Converting(folder, [{"prompt": "a"}], tmp_path)


def test_program_keeps_its_names_and_refuses_what_it_refused(torch, tmp_path):
    class Tokens(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(10, 4)

        def forward(self, ids, times):
            hidden = self.table(ids) * times
            return {"total": hidden.sum(1), "more": [hidden]}

    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=16)}
    module = Tokens()
    folder = saved(torch, tmp_path, module, (torch.ones(2, 3, dtype=int), 3), (axes, None))
    odd = [{"ids": [-1]}, {"ids": [10]}, {"ids": [1] * 17}]
    executor = assert_exact(Converting(folder, IDS, tmp_path), "onnx", IDS + odd)
    assert not any(isinstance(row, dict) for row in answers(executor, odd))
    expected = module(torch.tensor([IDS[2]["ids"]]), 3)["total"][0].detach()
    np.testing.assert_allclose(answers(executor, IDS)[2]["total"], expected, 1e-5)


def test_torchscript_is_converted_and_needs_no_trust(torch, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    (tmp_path / "model").mkdir()
    torch.jit.script(module.eval()).save(tmp_path / "model" / "net.pt")
    rows = [{"x": row} for row in X.tolist()]
    config = {"signature": {"inputs": [tensor("x", "FP32", [4]) | {"tensor": "input"}]}}
    converting = Converting(tmp_path / "model", rows, tmp_path, config, "cuda:0")
    got = column(converting.write("onnx").run(*rows), "output_0")
    np.testing.assert_allclose(got, module(torch.from_numpy(X)).detach(), atol=1e-6)
    assert "does not take TorchScript" in converting.why_unfit("compiled")


def test_operator_that_onnx_lacks_is_named(torch, tmp_path):
    class Special(torch.nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    folder = saved(torch, tmp_path, Special(), (torch.ones(2, 4),), ({0: torch.export.Dim("n")},))
    converting = Converting(folder, [{"x": X[0].tolist()}], tmp_path)
    for name in ("onnx", "onnx-int8"):
        assert "cannot export it to ONNX" in (reason := converting.why_unfit(name))
        assert "bessel_j0" in reason


@pytest.mark.gpu
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("name", "tolerance"), [("compiled", 5e-3), ("compiled-fp16", 5e-2)])
def test_cuda_graphs_answer_as_the_cpu_and_compile_nothing_live(
    torch, tiny, tmp_path, name, tolerance
):
    from workers.lifecycle.loading import load_version

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    folder = tiny.tiny_bert(tmp_path / "model")
    converting = Converting(folder, TEXTS, tmp_path, device="cuda:0", runs_on="cuda:0")
    made = converting.write(name)
    executor = load_version(made.version, made.folder, "cuda:0")
    rows = (TEXTS + converting.probes) * 5
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (1, 3, 17, len(rows)):
            expected = answers(converting.executor, rows[:count])
            assert_alike(expected, answers(executor, rows[:count]), tolerance)
