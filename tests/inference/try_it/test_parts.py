"""The form, the figures and the snippets of Try it, with no server."""

import base64
import json
import shlex

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.template.loader import render_to_string
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from batchline.core.config.options import parse_options
from batchline.core.config.version_config import Example
from batchline.core.data.signature import Signature
from batchline.core.errors import InvalidInput
from inference.try_it.drawing import draw
from inference.try_it.form import FormItem, TryForm
from inference.try_it.snippets import snippets
from tests.inference.try_it.models import HTML, photo
from tests.support.models import tensor


def signature(*inputs, **more):
    return parse_options({"inputs": list(inputs), **more}, Signature)


def read(spec, text):
    return TryForm(signature(spec), None, {"input-0": text}, {}).read().inputs


def encoded(data):
    return {"b64": base64.b64encode(data).decode()}


def figures(outputs, **inputs):
    return {figure.kind: figure.data for figure in draw(Signature(), inputs, outputs)}


@pytest.mark.parametrize(
    ("spec", "text", "expected"),
    [
        (tensor("x", "UINT64"), str(2**64 - 1), {"x": 2**64 - 1}),
        (tensor("x", "INT64", [1]), f"[{2**53 + 1}]", {"x": [2**53 + 1]}),
        (tensor("x"), " .5 ", {"x": 0.5}),
        (tensor("x"), "NaN", {"x": "NaN"}),
        (tensor("x"), "1e999", {"x": "1e999"}),
        (tensor("x"), "", {}),
        (tensor("x", "BOOL"), "false", {"x": False}),
        (tensor("x", "STRING"), " 12\r\nb ", {"x": " 12\nb "}),
        (tensor("x", "STRING"), "", {"x": ""}),
        (tensor("x", "DATETIME"), " 20240301 ", {"x": "20240301"}),
        (tensor("x", "DATETIME", nullable=True), "", {"x": None}),
        (tensor("x", "STRING", optional=True), "", {}),
    ],
)
def test_what_is_typed_is_sent_unchanged(spec, text, expected):
    assert json.dumps(read(spec, text)) == json.dumps(expected)


@pytest.mark.parametrize("text", ["[1, 2", "[" * 100_000, "[1e999]"], ids=["cut", "deep", "large"])
def test_json_that_cannot_be_read_names_its_input(text):
    with pytest.raises(InvalidInput) as caught:
        read(tensor("x", shape=[-1]), text)
    assert caught.value.path == "x"


def test_an_example_comes_back_from_the_form_that_it_filled():
    inputs = [tensor("n"), tensor("on", "BOOL"), tensor("s", "STRING"), tensor("file", "BYTES")]
    kinds = {"k": "integer", "b": "boolean", "stop": "strings", "t": "string"}
    parameters = [{"name": name, "type": kind} for name, kind in kinds.items()]
    taken = signature(
        *inputs, tensor("rows", "STRING", [-1, 2]), parameters=parameters, any_parameters=True
    )
    example = Example(
        {"n": 0, "on": False, "s": "7", "file": encoded(b"a"), "rows": [["é", '"']]},
        parameters={"k": 0, "b": False, "stop": ["a", "b"], "t": "1", "other": [1]},
    )
    sent = {bound.name: bound.value() for bound in TryForm(taken, example)}
    assert TryForm(taken, example, sent, {}).read() == FormItem(example.inputs, example.parameters)
    upload = {"input-3": SimpleUploadedFile("b.bin", b"b")}
    assert TryForm(taken, example, sent, upload).read().inputs["file"] == encoded(b"b")


def test_boxes_follow_a_photo_that_exif_turns_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    outputs = {"boxes": [[-5, 100, 100, 400]], "labels": ["cat"], "scores": [0.9]}
    (box,) = figures(outputs, image=encoded(photo(kind="JPEG", exif=exif)))["picture"]["boxes"]
    assert [box[side] for side in ("left", "top", "width", "height")] == [0, 25, 50, 75]


def test_bytes_that_could_hold_a_script_are_no_picture():
    svg = encoded(b'<svg xmlns="http://www.w3.org/2000/svg"><script>1</script></svg>')
    assert list(figures({"y": svg}, image=svg)) == ["json"]
    assert list(figures({"y": encoded(photo())})) == ["picture"]


def test_bars_come_highest_first():
    drawn = figures({"label": "b", "classes": ["a", "b"], "probabilities": [0.25, 0.75]})
    assert drawn["bars"]["rows"] == [("b", "0.7500", 75), ("a", "0.2500", 25)]
    assert drawn["values"] == [("label", "b")]


def test_spans_are_counted_in_code_points():
    outputs = {"words": ["Oslo"], "labels": ["LOC"], "starts": [5], "ends": [9], "scores": [1.0]}
    pieces = figures(outputs, text="😀 in Oslo!")["spans"]
    assert [(p["text"], p.get("label")) for p in pieces] == [
        ("😀 in ", None),
        ("Oslo", "LOC"),
        ("!", None),
    ]


def test_html_stays_text_in_every_figure():
    spans = {"words": [HTML], "labels": [HTML], "starts": [0], "ends": [4], "scores": [0.5]}
    outputs = spans | {"boxes": [[0, 0, 1, 1]], HTML: HTML, f"{HTML}1": [HTML], "rows": [[HTML]]}
    drawn = draw(Signature(), {"text": HTML, "image": encoded(photo())}, outputs)
    assert {f.kind for f in drawn} == {"picture", "spans", "bars", "values", "json", "table"}
    context = {"figures": drawn, "error": InvalidInput(HTML, HTML), "outputs": HTML}
    page = render_to_string("admin/inference/try/result.html", context)
    assert page.count("<img") == 1
    assert 'onerror="' not in page


@pytest.mark.parametrize("other", [1, "a", [], ["a"], [1], [0.5], [[]], [[1]], [[1, 2, 3, "NaN"]]])
def test_outputs_with_known_names_and_other_shapes_are_still_drawn(other):
    usual = {"boxes": [[0, 0, 1, 1]], "labels": ["a"], "scores": [0.5]}
    usual |= {"words": ["a"], "starts": [0], "ends": [1]}
    inputs = {"text": "abc", "image": encoded(photo())}
    for name in usual:
        assert draw(Signature(), inputs, usual | {name: other})[1:]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text(), st.text(min_size=1))
def test_snippets_quote_any_text(text, name):
    typed = FormItem({name: text}, {"p": [text, True, None]})
    shown = snippets("http://a", "m@1", Signature(), typed)
    assert json.loads(shlex.split(shown.curl)[-1]) == typed.body
    line = next(line for line in shown.python.split("\n") if line.startswith("inputs = "))
    assert eval(line.removeprefix("inputs = ")) == typed.inputs


def test_long_inputs_are_a_file_to_download():
    typed = FormItem({"x": [0.5] * 1000})
    shown = snippets("http://a", "m", signature(tensor("x", shape=[1000])), typed)
    assert shown.curl.endswith("-d @request.json")
    assert "request.json" in shown.python
    assert json.loads(base64.b64decode(shown.download.partition(",")[2])) == typed.body
