"""ONNX versions in INT8 and FP16, and with each item in a call of its own."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from batchline.core.errors import ModelError
from tests.support.inspected import loaded
from tests.support.models import edge, linear_onnx, onnx_graph, save_onnx
from tests.workers.optimization.converters.encoders.converted import (
    Converting,
    answers,
    assert_alike,
    column,
    cosines,
)
from workers.optimization.interface import Unfit

random = np.random.default_rng(0)
# One channel is far larger than the rest and matters no more, as in a transformer.
LOUD = np.array([300] + [1] * 31, np.float32)
TABLE = random.normal(size=(50, 32)).astype(np.float32) * LOUD
MATRIX = random.normal(size=(32, 24)).astype(np.float32) / LOUD[:, None]
TOKENS = [{"ids": random.integers(0, 50, n).tolist()} for n in (9, 1, 40, 3, 9, 17)]
PADDED = {"batchifier": "pad", "runtime_options": {"threads": 2}}


def token_model(folder):
    nodes = [make_node("Gather", ["table", "ids"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    ids, y = edge("ids", "INT64", ["batch", "n"]), edge("y", shape=["batch", "n", 24])
    model = onnx_graph(nodes, [ids], [y], {"table": TABLE, "w": MATRIX})
    (folder / "model").mkdir()
    (folder / "model" / "labels.txt").write_text("kept")
    return save_onnx(folder / "model", model, save_as_external_data=True, location="weights.bin")


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    return Converting(token_model(folder), TOKENS, folder, PADDED)


@pytest.fixture(scope="module")
def quantized(tokens):
    return tokens.write("onnx-int8")


def operators(version):
    return {node.op_type for node in onnx.load(version.folder / "optimized.onnx").graph.node}


def test_int8_stays_close_though_one_channel_dwarfs_the_rest(quantized):
    assert "MatMulInteger" in operators(quantized)
    for row, got in zip(TOKENS, quantized.run(*TOKENS), strict=True):
        assert cosines(TABLE[row["ids"]] @ MATRIX, got["y"]).min() > 0.995


def test_int8_item_gets_exactly_what_it_gets_alone(quantized):
    executor = quantized.executor()
    alone = [answers(executor, [row])[0] for row in TOKENS]
    assert_alike(alone, answers(executor, TOKENS), 0)
    assert_alike(alone[1:3], answers(executor, TOKENS[1:3]), 0)


def test_int8_files_do_not_give_away_a_value_of_the_data(tmp_path):
    x, y = edge("x", shape=["batch", 32]), edge("y", shape=["batch", 24])
    model = onnx_graph([make_node("MatMul", ["x", "w"], ["y"])], [x], [y], {"w": MATRIX})
    file, written = save_onnx(tmp_path / "model", model), set()
    for salary in (61_250, 68_900):
        (scratch := tmp_path / str(salary)).mkdir()
        candidates = Converting(file, [{"x": [salary] + [1] * 31}], scratch).candidates
        candidates["onnx-int8"].write(scratch)
        written.add(b"".join(each.read_bytes() for each in sorted(scratch.iterdir())))
    assert len(written) == 1


def test_int8_answers_a_nan_with_nans_as_the_original_does(tmp_path):
    nodes = [make_node("MatMul", ["x", "w"], ["y"]), make_node("Softmax", ["y"], ["p"])]
    outputs = [edge(name, shape=["batch", 24]) for name in "yp"]
    model = onnx_graph(nodes, [edge("x", shape=["batch", 32])], outputs, {"w": MATRIX})
    rows = [{"x": row} for row in TABLE[:16].tolist()]
    converting = Converting(save_onnx(tmp_path / "model", model), rows, tmp_path)
    gap, whole = converting.write("onnx-int8").run({"x": [1] * 5 + ["NaN"] + [1] * 26}, rows[0])
    assert np.isnan([gap["y"], gap["p"]]).all()
    assert cosines(TABLE[:1] @ MATRIX, whole["y"][None]) > 0.995


def test_int8_graph_whose_items_would_share_a_call_is_found_out(quantized):
    undeclared = loaded(quantized.folder, {"batchifier": "pad"})
    assert "its rows affect each other" in undeclared.inspection.runs_alone


def test_bad_item_fails_alone_among_calls_of_their_own(quantized):
    first, bad, last = quantized.run(TOKENS[0], {"ids": [99]}, TOKENS[2])
    assert isinstance(bad, ModelError)
    assert_alike(quantized.run(TOKENS[0], TOKENS[2]), [first, last], 0)


def test_candidate_has_the_other_files_and_not_the_old_weights(quantized):
    names = {file.name for file in quantized.folder.iterdir()}
    assert names == {"labels.txt", "optimized.onnx", "optimized.onnx.data"}


def test_quantized_version_is_not_quantized_again(quantized, tmp_path):
    with pytest.raises(Unfit, match="it computes in INT8 already"):
        Converting(quantized.folder, TOKENS, tmp_path, {"runtime_options": {"computes_in": "int8"}})


def test_calls_of_their_own_are_exact_at_every_probed_length(tokens):
    lengths = {len(row["ids"]) for row in tokens.probes}
    assert lengths >= {1, 2, 17, 510}
    assert not tokens.candidates["onnx-per-item"].lossy
    got = tokens.write("onnx-per-item").run(*tokens.probes)
    assert_alike([{"y": TABLE[row["ids"]] @ MATRIX} for row in tokens.probes], got)


def test_each_precision_says_where_it_does_not_fit(tokens, tmp_path):
    assert "on a CPU" in tokens.why_unfit("onnx-fp16")
    assert "no converter to BF16" in tokens.why_unfit("onnx-bf16")
    small = Converting(linear_onnx(tmp_path / "model"), [{"x": [1, 2, 3, 4]}], tmp_path)
    assert "no large matrix" in small.why_unfit("onnx-int8")
    assert all(candidate.lossy for candidate in small.candidates.values())


def test_fp16_is_written_for_a_gpu_and_keeps_the_callers_datatypes(tmp_path):
    on_gpu = Converting(token_model(tmp_path), TOKENS, tmp_path, PADDED, device="cuda:0")
    assert "for CPUs" in on_gpu.why_unfit("onnx-int8")
    halved = on_gpu.write("onnx-fp16")
    weights = onnx.load(halved.folder / "optimized.onnx").graph.initializer
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}
    assert_alike(answers(on_gpu.executor, TOKENS), halved.run(*TOKENS), 2e-2)


def test_convolutions_get_fixed_ranges_that_suit_further_items(tmp_path):
    nodes = [
        make_node("Conv", ["x", "k"], ["c"]),
        make_node("Relu", ["c"], ["r"]),
        make_node("Flatten", ["r"], ["y"]),
    ]
    x, y = edge("x", shape=["batch", 3, 4, 4]), edge("y", shape=["batch", 32])
    kernel = random.normal(size=(8, 3, 3, 3)).astype(np.float32)
    file = save_onnx(tmp_path / "model", onnx_graph(nodes, [x], [y], {"k": kernel}))
    rows = [{"x": image} for image in random.random((40, 3, 4, 4)).tolist()]
    converting = Converting(file, rows, tmp_path)
    quantized = converting.write("onnx-int8")
    assert "QuantizeLinear" in operators(quantized)
    expected, got = answers(converting.executor, rows), quantized.run(*rows)
    assert cosines(column(expected, "y"), column(got, "y")).min() > 0.99
