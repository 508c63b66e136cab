import subprocess
import sys

import pytest

import batchline
from batchline.core.config.version_config import Choice, read_config
from batchline.core.errors import InvalidConfig, TooLarge

CLEAN = """\
batchifier: none
signature:
  inputs: [{name: no, datatype: FP32, shape: [2], default: 0, max: 1e3}]
examples: [{inputs: {no: [1, 2]}, tolerance: 1e-3}]
"""


def test_plain_values_mean_what_people_expect():
    config = read_config(CLEAN)
    [spec] = config.signature.inputs
    assert (spec.name, spec.max, config.examples[0].tolerance) == ("no", 1000, 0.001)
    assert config.batchifier == Choice("none")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n# a comment\n{CLEAN}\n\npool:\n",
    ],
)
def test_a_file_as_editors_save_it_reads_the_same(saved):
    assert read_config(saved) == read_config(CLEAN)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("batching: {max_item: 3}", "batching: unknown key `max_item`"),
        ("batching: {max_items: 0}", "batching.max_items: expected a whole number of at least 1"),
        ("pool: a\npool: b", "line 2: .* the key pool is repeated"),
        ("a: [\n\n1", "line 3"),
        ("signature: {inputs: [{name: x, datatype: FP33, shape: []}]}", r"inputs\[0\].datatype"),
        ("signature: {inputs: [{name: x, datatype: INT8, shape: [], default: 300}]}", "default"),
        ("x: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: &a [*a]", "200,000 values"),
    ],
)
def test_a_bad_config_names_the_place_and_the_cause(text, said):
    with pytest.raises(InvalidConfig, match=said):
        read_config(text)


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("batchng: {}", "; did you mean `batching`?"),
        ("batching: {max_item: 3}", "; did you mean `max_items`?"),
        ("translator: {name: image, option: {}}", "; did you mean `options`?"),
        ("signature: {inputs: [{name: x, data_type: FP32}]}", "; did you mean `datatype`?"),
        ("examples: [{input: {}}]", "; did you mean `inputs`?"),
        ("batching: {runtim: onnx}", "unknown key `runtim`"),
        ("colour: red", "unknown key `colour`"),
    ],
)
def test_a_mistyped_key_is_told_the_nearest_one_of_its_place(text, ending):
    with pytest.raises(InvalidConfig) as caught:
        read_config(text)
    assert str(caught.value).endswith(ending)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("examples: [{inputs: {x: [" + "1," * 375_000 + "]}}]", "200,000 values; write it as JSON"),
        ("pool: " + "[" * 100 + "]" * 100, "nested more than 64 deep"),
        ('{"pool": [' + "[]," * 2_000_000 + "[]]}", "500,000 lists and objects"),
    ],
    ids=["long", "deep", "empty lists"],
)
def test_a_config_past_a_limit_is_refused_with_that_limit(text, said):
    for saved in (text, text.encode()):
        with pytest.raises(TooLarge, match=said):
            read_config(saved)


def test_json_may_hold_an_example_that_is_too_long_for_yaml():
    config = read_config('{"examples": [{"inputs": {"x": [' + "1," * 375_000 + "1]}}]}")
    assert len(config.examples[0].inputs["x"]) == 375_001


def test_the_public_names_start_no_server():
    code = (
        "import sys, batchline; [getattr(batchline, name) for name in batchline.__all__];"
        "print({'django', 'celery', 'redis'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert issubclass(batchline.InvalidInput, batchline.BatchlineError)
