"""Recorded answers tell a model that answers otherwise from rounding and from chance."""

import itertools
import time

import numpy as np
import pytest
from msgspec.structs import replace

from batchline.core.data.tensors import object_array
from tests.support import models
from tests.support.executors import executor_for, specs
from tests.support.inspected import loaded
from workers.lifecycle.proof.answers import Answers, Output, ask, take_answers
from workers.lifecycle.proof.comparison import Comparison

CPU = Comparison(1e-4)
GPU = Comparison(5e-3, other_device=True)
EXAMPLES = [{"inputs": {"x": x}} for x in (1.0, 2.0, 5.0)]
random = np.random.default_rng(0)


def model(predict, examples=EXAMPLES, **outputs):
    """`predict` takes the batch of x. Without `outputs`, it returns the batch of y."""
    call = (lambda i: predict(i["x"])) if outputs else (lambda i: {"y": predict(i["x"])})
    outputs = specs(**outputs or {"y": ("FP64",)})
    return executor_for(call, specs(x=("FP64",)), outputs, examples=examples)


def recorded(executor):
    return Answers.decode(take_answers(executor, CPU.tolerance).encode())


def differences(then, now, rules=CPU):
    answers = recorded(then)
    assert answers.items
    return rules.differences(answers, ask(now, answers.items))


def certain(then, now, rules=CPU):
    return [found.text for found in differences(then, now, rules) if found.certain]


@pytest.mark.parametrize(
    ("factor", "rules", "same"),
    [(1.00001, CPU, True), (1.001, CPU, False), (1.001, GPU, True), (1.02, GPU, False)],
)
def test_answers_may_differ_by_the_rounding_of_the_device(factor, rules, same):
    assert (not differences(model(lambda x: x), model(lambda x: x * factor), rules)) == same


def test_a_difference_names_the_output_and_both_values():
    found = certain(model(lambda x: 2 * x), model(lambda x: np.where(x == 5, 7, 2 * x)))
    assert found == ["'y' differs (expected 10.0, got 7.0)"]


def test_an_item_that_now_fails_is_a_difference():
    [first, *_] = certain(model(lambda x: x), model(lambda x: x.ptp_of_old()))
    assert "an item fails" in first
    assert "ptp_of_old" in first


def test_an_example_that_fails_is_not_recorded():
    def picky(x):
        assert 2 not in x
        return x

    assert [item.tensors["x"].item() for item in recorded(model(picky)).items] == [1, 5]


def noisy(factor):
    return model(lambda x: factor * x + random.normal(0, 0.01, x.shape))


def test_a_random_output_may_stray_as_far_as_chance_takes_it():
    assert not any(differences(noisy(2), noisy(2)) for _ in range(50))
    assert certain(noisy(2), noisy(2.5))


def test_a_model_that_has_become_random_differs():
    assert certain(model(lambda x: 2 * x), noisy(2))


def test_a_random_output_does_not_excuse_the_others():
    def draws(factor):
        def predict(x):
            return {"y": factor * x, "draw": random.integers(0, 2, x.shape)}

        return model(predict, y=("FP64",), draw=("INT64",))

    assert recorded(draws(2)).noise.keys() == {"draw"}
    assert not differences(draws(2), draws(2))
    assert {found.output for found in differences(draws(2), draws(3))} == {"y"}


def test_a_timestamp_is_not_compared_though_it_barely_moves_between_runs():
    ticks = itertools.count(time.time(), 0.001)
    today = model(lambda x: np.full(x.shape, next(ticks)))
    assert not differences(today, model(lambda x: np.full(x.shape, time.time() + 4e7)))


def test_ignored_outputs_are_not_compared_and_changing_ones_leave_a_doubt():
    then, now = model(lambda x: x), model(lambda x: x + 1)
    assert not differences(then, now, Comparison(1e-4, ignored=["y"]))
    assert {d.certain for d in differences(then, now, Comparison(1e-4, changing=["y"]))} == {False}


def test_a_label_may_flip_only_on_another_device_and_only_if_its_scores_agree():
    def classifier(lean):
        def predict(x):
            score = np.full(x.shape, 0.5 + lean)
            return {"score": score, "label": (score > 0.5).astype(np.int64)}

        return model(predict, score=("FP64",), label=("INT64",))

    assert certain(classifier(1e-6), classifier(-1e-6), CPU)
    assert not certain(classifier(1e-6), classifier(-1e-6), GPU)
    assert certain(classifier(0.2), classifier(-0.2), GPU)


@pytest.mark.parametrize(("flipped", "refused"), [(3, False), (300, True)])
def test_a_few_pixels_of_a_mask_may_flip_on_another_device(flipped, refused):
    def mask(ones):
        row = (np.arange(1000) < ones).astype(np.int64)
        return model(lambda x: {"y": np.tile(row, (len(x), 1))}, y=("INT64", 1000))

    assert bool(certain(mask(0), mask(flipped), GPU)) == refused


def test_a_large_output_is_stored_small_and_one_changed_value_still_shows():
    values = random.random(500_000)
    spoiled = values.copy()
    spoiled[123_457] = 2

    def large(row):
        return model(lambda x: {"y": np.tile(row, (len(x), 1))}, y=("FP64", len(row)))

    assert len(recorded(large(values)).encode()) < 100_000
    assert not differences(large(values), large(values * 1.00001))
    assert certain(large(values), large(spoiled))


def test_a_long_text_is_stored_small_and_its_last_letter_still_shows():
    text = random.bytes(500_000).hex()

    def writer(end):
        return model(lambda x: {"y": object_array([text + end] * len(x), x.shape)}, y=("STRING",))

    assert len(recorded(writer("a")).encode()) < 1000
    assert not differences(writer("a"), writer("a"))
    assert certain(writer("a"), writer("b"))


def test_seeded_inputs_of_the_size_of_a_photo_are_stored_small(tmp_path):
    answers = recorded(loaded(models.scale_onnx(tmp_path, shape=(3, 640, 640))).executor())
    assert len(answers.items) == 2
    assert len(answers.encode()) < 500_000


def test_seeded_inputs_reach_beyond_the_values_of_dummy_inputs(tmp_path):
    then = loaded(models.scale_onnx(tmp_path, factor=1), trusted=False).executor()
    clips = executor_for(lambda i: {"y": i["x"].clip(0, 5)}, specs(x=("FP32",)), specs(y=("FP32",)))
    assert certain(then, clips)


def test_code_that_did_not_survive_dummy_inputs_is_not_given_any():
    executor = model(lambda x: x, examples=[])
    inspection = replace(executor.version.inspection, runs_alone="it exited")
    executor.version = replace(executor.version, inspection=inspection, trusted=True)
    assert (recorded(executor).items, executor.runtime.calls) == ([], [])


def test_an_image_model_without_examples_gets_seeded_images():
    def brightness(scale):
        return executor_for(
            lambda i: {"y": scale * i["x"].mean(axis=(1, 2, 3))},
            specs(x=("FP32", 3, 8, 8)),
            specs(y=("FP32",)),
            translator={"name": "image", "options": {"mean": [0, 0, 0], "std": [1, 1, 1]}},
        )

    assert not differences(brightness(1), brightness(1))
    assert certain(brightness(1), brightness(2))


def generated(tokens, *top):
    """An answer whose text is its tokens. `top` holds each step's two best log-probabilities."""
    arrays = {
        "text": object_array([tokens], ()),
        "token_ids": np.array([ord(token) for token in tokens]),
        "top_tokens": np.array([[token, "?"] for token in tokens], object),
        "top_logprobs": np.array(top, np.float32),
    }
    return {name: Output(array.shape, array) for name, array in arrays.items()}


SURE, TIED = (-0.01, -5), (-0.7, -0.71)


@pytest.mark.parametrize(
    ("then", "now", "rules", "refused"),
    [
        (generated("abc", SURE, TIED, SURE), generated("axy", SURE, TIED, TIED), GPU, False),
        (generated("abc", SURE, SURE, SURE), generated("axy", SURE, TIED, SURE), GPU, True),
        (generated("abc", SURE, SURE, SURE), generated("axy", SURE, SURE, SURE), GPU, True),
        (generated("abc", SURE, SURE, SURE), generated("abc", SURE, SURE, TIED), CPU, True),
        (generated("abc", SURE, SURE, SURE), generated("ab", SURE, SURE), GPU, True),
    ],
)
def test_generated_text_may_fork_only_at_a_near_tie(then, now, rules, refused):
    rules = Comparison(rules.tolerance, rules.other_device, generates=True)
    found = rules.differences(Answers(outputs=[then]), [now])
    assert any(each.certain for each in found) == refused


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "saved"), [("llama", {"do_sample": True}), ("bloom", {}), ("t5", {"num_beams": 3})]
)
def test_a_real_generator_may_round_otherwise_but_not_have_other_weights(tmp_path, kind, saved):
    import torch

    from tests.workers.generation.test_transformers import save_generation, save_tiny

    longer = {"max_new_tokens": 20}
    examples = [{"inputs": {"prompt": p}, "parameters": longer} for p in ("The sea", "Once upon")]
    config = {"examples": examples, "runtime_options": {"threads": 1}}
    version = loaded(save_generation(save_tiny(tmp_path, kind), **saved), config)

    def shaken(share):
        executor = version.executor()
        torch.manual_seed(0)
        for weight in executor.runtime._module.parameters():
            weight.data *= 1 + share * torch.randn_like(weight)
        return executor

    rules = Comparison(GPU.tolerance, other_device=True, generates=True)
    assert not recorded(shaken(0)).noise
    assert not certain(shaken(0), shaken(2**-11), rules)
    assert certain(shaken(0), shaken(0.3), rules)
