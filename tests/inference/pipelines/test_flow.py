"""Joins, triggers and windows, on a clock that the test holds."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.core.data.checks import check_rows
from batchline.core.data.items import Block, Items, join_alike, single
from batchline.core.errors import BatchlineError, ModelError
from batchline.core.pipelines.flow import Flow
from tests.inference.pipelines.graphs import Models, output, step
from tests.support.models import tensor

KINDS = ("inner", "outer", "any")


def start(plan, *rows, parameters=None):
    return Flow(plan, check_rows(plan.version.signature, rows, parameters).blocks, 0)


def give(flow, name, index=0, **values):
    flow.succeed(name, single(index, {k: np.float32(v).reshape(()) for k, v in values.items()}))


def plain(items):
    return [
        {name: a.tolist() for name, a in row.items()} if isinstance(row, dict) else row
        for row in items.rows()
    ]


def called(flow, name):
    """The only item's inputs, if the step is due to run."""
    blocks = flow.take_calls().get(name)
    return blocks and plain(Items(1, blocks))[0]


@pytest.fixture(params=["inputs", "triggers"])
def joining(request):
    """Makes a flow in which `c` joins the branches `a` and `b`, and says what `c` would get."""

    def make(kind, window_ms=0):
        models = Models().add("a", ["x"], [tensor("u", optional=True)])
        models.add("b", ["x"], [tensor("v", optional=True)])
        if request.param == "inputs":
            models.add("c", [tensor(name, optional=True) for name in "uv"], ["y"])
            last = step("c", "a", "b", inputsJoinType=kind, joinWindowMs=window_ms)
        else:
            models.add("c", ["x"], ["y"])
            last = step("c", triggers=["a", "b"], triggersJoinType=kind, joinWindowMs=window_ms)
        flow = start(models.plan([step("a"), step("b"), last], "c"), {"x": 5})
        assert flow.take_calls().keys() == {"a", "b"}
        return flow, (lambda **values: values if request.param == "inputs" else {"x": 5})

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_join_fires_once_for_two_branches(joining, kind):
    flow, gets = joining(kind)
    give(flow, "b", v=2)
    assert called(flow, "c") == (gets(v=2) if kind == "any" else None)
    give(flow, "a", u=1)
    assert called(flow, "c") == (None if kind == "any" else gets(u=1, v=2))


@pytest.mark.parametrize("kind", KINDS)
def test_branch_that_gives_nothing_is_not_waited_for(joining, kind):
    flow, gets = joining(kind, 60_000)
    give(flow, "a")
    if kind == "inner":
        [error] = flow.take_results().rows()
        assert (error.code, "a.outputs had no u" in error.message) == ("no_output", True)
    give(flow, "b", v=2)
    assert called(flow, "c") == (None if kind == "inner" else gets(v=2))


@pytest.mark.parametrize("kind", KINDS)
def test_item_that_no_branch_answers_ends_at_once(joining, kind):
    flow, _ = joining(kind, 60_000)
    give(flow, "a")
    give(flow, "b")
    assert flow.take_results().errors[0].code == "no_output"


@pytest.mark.parametrize("kind", KINDS)
def test_slow_branch_and_the_window_that_opens_at_the_first_arrival(joining, kind):
    flow, gets = joining(kind, 100)
    flow.advance(10)
    give(flow, "a", u=1)
    flow.advance(10.099)
    assert called(flow, "c") == (gets(u=1) if kind == "any" else None)
    flow.advance(10.101)
    assert called(flow, "c") == (gets(u=1) if kind == "outer" else None)
    errors = flow.take_results().errors
    assert ["joinWindowMs of step c" in e.message for e in errors.values()] == [True][
        : kind == "inner"
    ]
    give(flow, "b", v=2)
    assert not flow.take_calls()


@pytest.mark.parametrize("kind", KINDS)
def test_failing_branch_fails_the_item_whatever_the_join(joining, kind):
    flow, _ = joining(kind)
    flow.fail("a", [0], ModelError("boom"))
    give(flow, "b", v=2)
    error = flow.take_results().errors[0]
    assert (error.code, error.path, error.message) == (
        "model_error",
        "steps.a",
        "step a (a@1): boom",
    )
    assert not flow.take_calls()


def test_trigger_counts_presence_and_two_tensors_of_one_source_act_as_any():
    flags = [tensor(name, "BOOL", optional=True) for name in ("go", "also")]
    models = Models().add("a", ["x"], flags).add("b", ["x"], ["y"])
    steps = [step("a"), step("b", triggers=["a.outputs.go", "a.outputs.also"])]
    flow = start(models.plan(steps, "b"), {"x": 5})
    flow.succeed("a", Block([0], {"go": np.array([False])}))
    assert called(flow, "b") == {"x": 5}


def test_false_for_an_input_that_only_triggers_is_refused():
    models = Models().add("a", ["x"], ["y"]).add("b", ["x", tensor("approved", "BOOL")], ["y"])
    triggers = ["p.inputs.approved"]
    rows = {"x": 1, "approved": False}, {"x": 2, "approved": True}
    flow = start(models.plan([step("a", "p.inputs.x", triggers=triggers)], "a"), *rows)
    assert str(flow.take_results().errors[0]) == (
        "approved: it triggers a step by being present, so leave it out instead of false"
    )
    assert plain(Items(2, flow.take_calls()["a"])) == [None, {"x": 2}]
    read = start(models.plan([step("b", triggers=triggers)], "b"), rows[0])
    assert called(read, "b") == rows[0]


def test_missing_cells_booleans_and_unused_columns_reach_a_step_as_they_would_alone():
    inputs = [
        tensor("sex", "STRING", nullable=True),
        tensor("adult", booleans=True),
        tensor("id", optional=True, ignored=True),
    ]
    plan = Models().add("a", inputs, ["y"]).plan([step("a")], "a")
    flow = start(plan, {"sex": None, "adult": True, "id": "N1"}, {"sex": "f", "adult": 0})
    assert plain(Items(2, flow.take_calls()["a"])) == [{"adult": 1}, {"sex": "f", "adult": 0}]


def test_item_outside_a_later_steps_bounds_fails_alone():
    models = Models().add("a", ["x"], ["y"]).add("b", [tensor("y", max=10)], ["z"])
    flow = start(models.plan([step("a"), step("b", "a")], "b"), {"x": 1}, {"x": 2})
    flow.succeed("a", Block([1, 0], {"y": np.float32([11, 3])}))
    assert str(flow.take_results().errors[1]).startswith("steps.b: step b (b@1): y: 11.0 is above")
    assert plain(Items(2, flow.take_calls()["b"])) == [{"y": 3}, None]


def test_step_off_the_outputs_path_runs_after_the_answer():
    models = Models().add("a", ["x"], ["y"]).add("b", ["x"], ["z"]).add("log", ["z"], ["ok"])
    flow = start(models.plan([step("a"), step("b"), step("log", "b")], "a"), {"x": 1})
    give(flow, "a", y=2)
    assert plain(flow.take_results()) == [{"y": 2}]
    give(flow, "b", z=3)
    assert called(flow, "log") == {"z": 3}
    flow.fail("log", [0], ModelError("too late to matter"))
    assert not flow.take_results().errors


def test_each_step_gets_the_parameters_that_it_declares():
    models = Models().add("a", ["x"], ["y"], parameters=[{"name": "k", "type": "integer"}])
    models.add("b", ["x"], ["z"], parameters=[{"name": "s", "type": "string", "default": "own"}])
    plan = models.plan([step("a"), step("b")], output("a", "b"))
    calls = start(plan, {"x": 1}, {"x": 1}, parameters=[{"k": 3}, {"k": 4}]).take_calls()
    assert [(b.indexes, b.parameters) for b in calls["a"]] == [([0], {"k": 3}), ([1], {"k": 4})]
    assert [block.parameters for block in calls["b"]] == [{"s": "own"}] * 2


def run_model(name, inputs):
    """Depends on every input and its name. It routes some items, and fails on a few."""
    chance = random.Random(repr((name, sorted(inputs.items()))))
    if chance.random() < 0.04:
        return ModelError("boom")
    given = [side for side in "lr" if chance.random() < 0.8]
    return {f"{name}{side}": [chance.randrange(10**9)] * chance.randint(1, 2) for side in given}


def random_pipeline(chance):
    """Each join is its kind, and for each source the tensors that it picks."""
    offers = {"p.inputs": ["x"]}

    def join(least):
        sources = chance.sample(list(offers), min(chance.randint(least, 3), len(offers)))
        picks = {s: chance.sample(offers[s], chance.randint(1, len(offers[s]))) for s in sources}
        return chance.choice(KINDS), picks

    steps = {}
    for number in range(chance.randint(1, 6)):
        name = f"s{number}"
        steps[name] = join(1), join(0) if chance.random() < 0.4 else ("inner", {})
        offers[f"{name}.outputs"] = [f"{name}l", f"{name}r"]
        offers[f"{name}.inputs"] = list(renames(steps[name][0][1]).values())
    return steps, join(1)


def renames(picks):
    return {f"{s}.{t}": f"{s}_{t}".replace(".", "_") for s, names in picks.items() for t in names}


def plan_of(steps, answer):
    def specs(names):
        return [tensor(name, "INT64", [-1], optional=True) for name in names]

    models, listed = Models(), []
    for name, ((kind, picks), (trigger_kind, triggers)) in steps.items():
        models.add(name, specs(renames(picks).values()), specs([f"{name}l", f"{name}r"]))
        fields = {"inputsJoinType": kind, "triggersJoinType": trigger_kind}
        fields |= {"tensorMap": renames(picks), "triggers": list(renames(triggers))}
        listed.insert(0, step(name, *renames(picks), **fields))
    names = renames(answer[1])
    return models.plan(listed, output(*names, stepsJoin=answer[0], tensorMap=names))


def evaluate(steps, answer, x, started):
    """One item, a step at a time: the results that it may have, and each step's inputs.

    Which source is first at an `any` join is a matter of timing, so `started` says that.
    """
    held, inputs, failures = {"p.inputs": {"x": x}}, {}, []

    def passing(kind, picks):
        messages = [
            {renames(picks)[f"{s}.{t}"]: held[s][t] for t in names if t in held.get(s, {})}
            for s, names in picks.items()
        ]
        if not any(messages) or (kind == "inner" and not all(messages)):
            return []
        merged = {name: value for message in messages for name, value in message.items()}
        return list(filter(None, messages)) if kind == "any" else [merged]

    for name, (fed, triggers) in steps.items():
        choices = passing(*fed)
        if choices and (not triggers[1] or passing(*triggers)):
            inputs[name] = started[name] if started.get(name) in choices else choices[0]
            held[f"{name}.inputs"] = inputs[name]
            outputs = run_model(name, inputs[name])
            if isinstance(outputs, BatchlineError):
                failures.append(f"steps.{name}")
            else:
                held[f"{name}.outputs"] = outputs
    return [*(passing(*answer) or ["no_output"]), *failures], inputs


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_random_graph_in_any_order_agrees_with_a_sequential_evaluation(seed):
    chance = random.Random(seed)
    steps, answer = random_pipeline(chance)
    plan = plan_of(steps, answer)
    xs = [[index] * chance.randint(1, 2) for index in range(chance.randint(1, 10))]
    flow = start(plan, *({"x": x} for x in xs))
    results, started, running = {}, [{} for _ in xs], []
    while True:
        for index, row in enumerate(plain(flow.take_results())):
            if row is not None:
                assert index not in results
                results[index] = row if isinstance(row, dict) else row.path or row.code
        for name, blocks in flow.take_calls().items():
            for index, inputs in enumerate(plain(Items(len(xs), blocks))):
                if inputs is not None:
                    assert name not in started[index]
                    started[index][name] = inputs
                    running.append((name, index))
        if not running:
            break
        # Some of one step's items come back, out of order.
        chance.shuffle(running)
        name = running[0][0]
        back = [index for each, index in running if each == name][: chance.randint(1, 6)]
        running = [pair for pair in running if pair[0] != name or pair[1] not in back]
        singles = []
        for index in back:
            outputs = run_model(name, started[index][name])
            if isinstance(outputs, BatchlineError):
                flow.fail(name, [index], outputs)
            else:
                singles.append(single(index, {k: np.array(v) for k, v in outputs.items()}))
        for block in join_alike(singles):
            flow.succeed(name, block)
    for index, x in enumerate(xs):
        allowed, inputs = evaluate(steps, answer, x, started[index])
        assert results[index] in allowed
        assert all(inputs.get(name) == got for name, got in started[index].items())
        if not any(isinstance(each, str) and each.startswith("steps.") for each in allowed):
            assert inputs.keys() & plan.after_answer <= started[index].keys()
