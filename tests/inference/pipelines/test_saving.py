"""Reading a manifest, checking it against signatures, and deriving the pipeline's own."""

import pytest
from msgspec.structs import replace

from batchline.core.config.options import to_data
from batchline.core.errors import BatchlineError, InvalidConfig
from batchline.core.pipelines.plan import make_plan
from tests.inference.pipelines.graphs import Models, manifest, output, step
from tests.support.models import tensor

SELDON = """\
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata: {name: a}
spec: {storageUri: somewhere}
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Pipeline
metadata:
  name: chain.v2
  namespace: seldon-mesh
spec:
  steps:
    - name: b
      inputs:
      - a
      tensorMap:
        a.outputs.y: x
      batch: {size: 10}
    - name: a
      inputs: [chain.v2.inputs.x]
      triggers:
  output:
    steps:
    - b
"""
A_TO_X = {"a.outputs.y": "x"}


@pytest.fixture
def models():
    made = Models().add("a", ["x"], ["y"]).add("b", ["x"], ["y"]).add("sum", ["u", "v"], ["w"])
    made.add("whole", [tensor("x", "INT64")], [tensor("y", "INT64")])
    made.add("wide", [tensor("x", shape=[4])], [tensor("y", shape=[4])])
    return made.add("route", ["x"], [tensor("left", optional=True), tensor("right", optional=True)])


@pytest.mark.parametrize(
    "text",
    [
        SELDON.encode(),
        SELDON.replace("\n", "\r\n").encode("utf-8-sig"),
        SELDON.rpartition("---\n")[2].encode("utf-16"),
    ],
)
def test_seldon_manifest_is_taken_as_it_is(models, text):
    version = models.save(text, name="other")
    assert [each.name for each in version.inspection.graph.steps] == ["a", "b"]
    assert to_data(version.signature) == {"inputs": [tensor("x")], "outputs": [tensor("y")]}
    assert any("`batch` of step b" in note for note in version.inspection.notes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (manifest([], "a"), ["spec.steps"]),
        (manifest([step("a")], None), ["spec.output.steps"]),
        (manifest([step("a", inputz=[])], "a"), ["spec.steps[0]", "inputz"]),
        (manifest([step("a", inputsJoinType="left")], "a"), ["inputsJoinType", "left"]),
        (manifest([step("a"), step("a")], "a"), ["two steps are named a"]),
        (manifest([step("p")], "p"), ["named like the pipeline"]),
        (manifest([step("a", "ghost")], "a"), ["step a", "unknown step ghost"]),
        (manifest([step("a")], "ghost"), ["output", "unknown step ghost"]),
        (manifest([step("ghost")], "ghost"), ["step ghost", "no model named"]),
        (manifest([step("a"), step("b", "a.results")], "b"), ["step b", "a.results"]),
        (manifest([step("a", "b"), step("b", "a")], "b"), ["cycle", "a -> b"]),
        (manifest([step("a", triggers=["b"]), step("b", "a")], "b"), ["cycle", "a -> b"]),
        (manifest([step("a", batch={"rolling": True})], "a"), ["step a", "batch.rolling"]),
        (manifest([step("a", batch={"stride": 2})], "a"), ["batch", "stride"]),
        (manifest([step("a")], "a", dataflow={"sample": 0.1}), ["spec.dataflow", "sample"]),
        (manifest([step("a")], "a", allowCycles=True), ["allowCycles"]),
        (manifest([step("a")], "a", input={"externalInputs": ["q.outputs"]}), ["externalInputs"]),
        (manifest([step("a"), step("b", "a.outputs.z")], "b"), ["step b", "a.outputs.z"]),
        (manifest([step("a"), step("b", triggers=["a.outputs.z"])], "b"), ["b", "a.outputs.z"]),
        (manifest([step("a"), step("b", "a")], "b"), ["step b", "a.outputs has y", "tensorMap"]),
        (manifest([step("a"), step("b", tensorMap=A_TO_X)], "b"), ["step b", "a.outputs.y"]),
        (
            manifest([step("a"), step("whole", "a", tensorMap=A_TO_X)], "whole"),
            ["step whole", "x is INT64", "a.outputs.y is FP32"],
        ),
        (
            manifest([step("a"), step("wide", "a", tensorMap=A_TO_X)], "wide"),
            ["step wide", "shape [4]", "a.outputs.y is FP32 of shape []"],
        ),
        (
            manifest([step("a"), step("sum", "a", tensorMap={"a.outputs.y": "u"})], "sum"),
            ["step sum", "input v", "a.outputs"],
        ),
        (manifest([step("a"), step("b")], output("a", "b")), ["a.outputs.y and b.outputs.y clash"]),
        (
            manifest([step("a"), step("b", "a", "p.inputs.x", tensorMap=A_TO_X)], "b"),
            ["step b", "a.outputs.y and the request's x clash"],
        ),
        (manifest([step("a"), step("whole")], "a"), ["step a takes it as FP32", "whole as INT64"]),
        (
            manifest(
                [step("a"), step("whole", tensorMap={"p.inputs.n": "x"})],
                output("a", "whole", stepsJoin="any"),
            ),
            ["FP32 of shape [] from a.outputs.y", "INT64 of shape [] from whole.outputs.y"],
        ),
        (b"runtime: onnx", ["kind: Pipeline", "--config"]),
        (b"a: 1\n---\nspec: [", ["line 3"]),
        (b"#" * 2**21, ["larger than"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_refusal_names_both_ends(models, text, words):
    with pytest.raises(BatchlineError) as refusal:
        models.save(text)
    assert all(word in str(refusal.value) for word in words), refusal.value


def test_inputs_are_those_that_no_step_feeds(models):
    fed = step("sum", "a", "p", tensorMap={"a.outputs.y": "u", "p.inputs.bias": "v"})
    assert to_data(models.plan([step("a"), fed], "sum").version.signature) == {
        "inputs": [tensor("x"), tensor("bias")],
        "outputs": [tensor("w")],
    }


def test_shared_input_suits_every_step(models):
    models.add("c", [tensor("x", shape=[-1, 2], min=0)], ["c"])
    models.add("d", [tensor("x", shape=[3, -1], min=-5, max=9)], ["d"])
    signature = models.plan([step("c"), step("d")], output("c", "d")).version.signature
    assert to_data(signature.inputs) == [tensor("x", shape=[3, 2], min=0, max=9)]


@pytest.mark.parametrize(("kind", "optional"), [("inner", False), ("outer", True), ("any", True)])
def test_tensors_of_branches_are_optional_unless_the_join_is_inner(models, kind, optional):
    steps = [step("a"), step("b", tensorMap={"p.inputs.q": "x"})]
    answer = output("a", "b", stepsJoin=kind, tensorMap={"b.outputs.y": "z"})
    signature = models.plan(steps, answer).version.signature
    assert [spec.optional for spec in signature.inputs + signature.outputs] == [optional] * 4


def test_input_that_only_triggers_is_a_bool_unless_declared(models):
    steps = [step("a", "p.inputs.x", triggers=["p.inputs.go"])]
    assert to_data(models.plan(steps, "a").version.signature.inputs[1]) == tensor("go", "BOOL")
    config = {"signature": {"inputs": [tensor("go", "FP32", [1])]}}
    declared = models.plan(steps, "a", config).version.signature
    assert to_data(declared.inputs) == [tensor("x"), tensor("go", "FP32", [1])]


def test_input_that_only_triggers_has_no_default(models):
    steps = [step("a", "p.inputs.x", triggers=["p.inputs.go"])]
    config = {"signature": {"inputs": [tensor("go", "BOOL", default=False)]}}
    with pytest.raises(InvalidConfig, match="go only triggers, so any default would fire it"):
        models.plan(steps, "a", config)


def test_columns_classes_and_missing_values_are_the_steps(models):
    row = tensor("x", shape=[2], columns=["age", "mass"], nullable=True)
    scores = tensor("y", shape=[2], classes=["fraud", "ok"])
    version = models.add("a", [row], [scores]).plan([step("a")], "a").version
    assert version.signature == models["a"].signature
    models.add("c", [row | {"columns": ["mass", "age"]}], ["z"])
    with pytest.raises(InvalidConfig, match="steps a and c take different columns"):
        models.plan([step("a"), step("c")], "a")
    models.add("a", [row], [scores | {"classes": ["clean", "fraud"]}])
    with pytest.raises(InvalidConfig, match=r"a\.outputs\.y has other classes: clean, fraud"):
        make_plan(version, models.find)


def test_first_axis_is_in_doubt_where_a_steps_is(models):
    assert not models.plan([step("a")], "a").version.axis_in_doubt
    inspection = replace(models["a"].inspection, runs_alone="its rows affect each other")
    models["a"] = replace(models["a"], inspection=inspection)
    assert models.plan([step("a")], "a").version.axis_in_doubt
    assert not models.plan([step("a")], "a", {"batchifier": "stack"}).version.axis_in_doubt


def test_step_that_no_longer_keeps_the_signature_is_refused(models):
    version = models.plan([step("a")], "a").version
    for changed in (tensor("y", "FP64"), tensor("y", shape=[1]), tensor("z")):
        models.add("a", ["x"], [changed])
        with pytest.raises(InvalidConfig, match=r"promises y.*a\.outputs"):
            make_plan(version, models.find)
    models.add("a", ["x", tensor("extra", default=0)], ["y", "more"])
    assert make_plan(version, models.find).steps == {"a": "a@1"}


def test_pipelines_nest_but_not_in_a_cycle_or_without_end(models):
    models.save(manifest([step("a")], "a"), name="level0")
    for level in range(1, 8):
        models.save(manifest([step("s", model=f"level{level - 1}")], "s"), name=f"level{level}")
    assert make_plan(models["level1"], models.find).steps == {"s": "level0@1", "s/a": "a@1"}
    with pytest.raises(InvalidConfig, match="nested over 8"):
        models.save(manifest([step("s", model="level7")], "s"))
    models["a"] = models["level1"]
    with pytest.raises(InvalidConfig, match="cycle, level1@1 -> level0@1 -> level1@1"):
        make_plan(models["level1"], models.find)
