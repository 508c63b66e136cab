"""The sampler on NumPy's arrays and, as heavy tests, on PyTorch's and against transformers."""

from collections import Counter

import numpy as np
import pytest

from tests.support.letters import Bytes
from workers.generation.generator import Generation, Sampling
from workers.generation.sampling import Sampler
from workers.generation.tokens import Decoding

MIXED = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.5, "logprobs": True},
    {"repetition_penalty": 3, "logprobs": True, "top_logprobs": 3},
    {"temperature": 2, "top_k": 5, "top_p": 0.8, "frequency_penalty": 2},
    {"temperature": 1, "top_k": 40, "min_p": 0.2, "logit_bias": {7: 4.0}},
    {"temperature": 1, "top_p": 0.1, "allowed": range(30, 70)},
    {"presence_penalty": 2, "allowed": [31, 32, 199]},
]


def decoding(prompt=(0,), allowed=None, chance=None, **options):
    made = Decoding(Generation("", Sampling(99, **options)), Bytes(), list(prompt), 99)
    # Stands for the seed that an item without one is given.
    made.seed = made.seed if chance is None else chance
    if allowed is not None:
        words = np.zeros(max(allowed) // 32 + 1, np.uint32)
        for token in allowed:
            words[token // 32] |= 1 << token % 32
        made.allowed = lambda: words.view(np.int32)
    return made


def extend(decodings, row, times=1):
    logits = np.tile(np.float32(row), (len(decodings), 1))
    logits.flags.writeable = False
    for _ in range(times):
        Sampler().extend(decodings, logits)
    return [[piece.token_id for piece in each.generation.pieces] for each in decodings]


def run_mixed(sampler, convert=np.asarray, rows=slice(None)):
    seeds = [{"chance" if at % 3 == 1 else "seed": at} for at in range(len(MIXED))]
    decodings = [decoding(**seed, **each) for seed, each in zip(seeds, MIXED, strict=True)][rows]
    for logits in np.random.default_rng(0).normal(0, 2, (20, len(MIXED), 200)).astype(np.float32):
        sampler.extend(decodings, convert(logits[rows]))
    assert [len(each.generation.pieces) for each in decodings] == [20] * len(decodings)
    return [piece for each in decodings for piece in each.generation.pieces]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [5, 3, 1.5, 0.5]),
        ({"temperature": 0.5}, [25, 9, 2.25, 0.25]),
        ({"temperature": 1e-300}, [1, 0, 0, 0]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_p": 0.85}, [5, 3, 1.5, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        # top_p is a share of what top_k leaves, and of what min_p has yet to take.
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.5, "top_p": 0.6}, [5, 3, 0, 0]),
        ({"repetition_penalty": 2}, [2.5, 3, 1.5, 0.5]),
        ({"logit_bias": {0: -100.0, 3: np.log(4)}}, [0, 3, 1.5, 2]),
        ({"allowed": [2, 3], "top_k": 2}, [0, 0, 1.5, 0.5]),
    ],
)
@pytest.mark.parametrize("seed", ["seed", "chance"])
def test_samples_follow_their_distribution(options, weights, seed):
    decodings = [decoding(**{seed: n, "temperature": 1} | options) for n in range(2000)]
    row = [*np.log([0.5, 0.3, 0.15, 0.05]), -np.inf]
    counts = Counter(token for (token,) in extend(decodings, row))
    assert {token for token in range(4) if weights[token]} == counts.keys()
    shares = [counts[token] / 2000 for token in range(4)]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [62, 156, 195, 164, 76, 151, 17, 5]),
        ({"top_p": 0.4}, [62, 116, 195, 164, 89, 79, 46, 41]),
        ({"top_k": 9, "repetition_penalty": 1.5}, [62, 48, 195, 164, 89, 79, 46, 41]),
    ],
)
def test_seed_gives_the_sample_that_examples_stored_by_0_2_0_hold(options, tokens):
    row = np.random.default_rng(0).normal(0, 2, 200)
    assert extend([decoding(seed=7, temperature=1.5, **options)], row, times=8) == [tokens]


def test_each_row_of_a_mixed_batch_gets_what_it_gets_alone():
    alone = [run_mixed(Sampler(), rows=slice(at, at + 1)) for at in range(len(MIXED))]
    assert run_mixed(Sampler()) == [piece for pieces in alone for piece in pieces]
    assert {piece.token_id for piece in alone[-1]} == {31, 32, 199}


def test_sample_survives_the_rounding_of_another_batch():
    def rounded(logits):
        return logits + np.random.default_rng(1).normal(0, 1e-4, logits.shape).astype(np.float32)

    exact, other = run_mixed(Sampler()), run_mixed(Sampler(), rounded)
    assert [piece.token_id for piece in exact] == [piece.token_id for piece in other]


def test_presence_and_frequency_count_only_generated_tokens():
    both = [decoding([0, 0, 0], presence_penalty=1.2), decoding([0, 0, 0], frequency_penalty=0.7)]
    assert extend(both, [3, 2, 1.1], times=6) == [[0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 1, 2]]


def test_logprobs_are_the_models_own_before_any_rule():
    each = decoding(allowed=[1, 2], logit_bias={2: 5.0}, logprobs=True, top_logprobs=9)
    extend([each], [*np.log([0.5, 0.3, 0.2]), -np.inf])
    (piece,) = each.generation.pieces
    assert (piece.token_id, piece.logprob) == (2, pytest.approx(np.log(0.2)))
    assert [text for text, _ in piece.top] == ["\0", "\1", "\2", "\3"]
    assert [value for _, value in piece.top] == pytest.approx([*np.log([0.5, 0.3, 0.2]), -9999])


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("options", "row", "message"),
    [
        ({}, [1, np.nan, 0], "NaN or infinite"),
        ({}, [1, np.inf, 0], "NaN or infinite"),
        ({"allowed": [0]}, [1, np.nan, 0], "NaN or infinite"),
        ({"allowed": [1]}, [1, -np.inf, 0], "rules out every allowed token"),
        ({"logit_bias": {3: 1.0}}, [1, 0, 0], "logit_bias: the model has no token 3; .* 0 to 2"),
        ({"logit_bias": {-1: 1.0}}, [1, 0, 0], "logit_bias: the model has no token -1"),
    ],
)
def test_bad_row_fails_alone(options, row, message, temperature):
    common = {"temperature": temperature, "logprobs": True}
    rows = [decoding(**common), decoding(**common, **options), decoding(**common)]
    Sampler().extend(rows, np.float32([[0, 0, 99], row, [0, 99, 0]]))
    assert [each.tokens for each in rows] == [[0, 2], [0], [0, 1]]
    with pytest.raises(Exception, match=message):
        raise rows[1].generation.error


@pytest.mark.parametrize("method", ["allowed", "add"])
def test_decoding_that_raises_fails_alone(method):
    rows = [decoding(), decoding(), decoding()]
    setattr(rows[1], method, lambda *_: 1 / 0)
    assert extend(rows, [0, 1]) == [[1], [], [1]]
    assert rows[1].generation.error.code == "model_error"


@pytest.mark.heavy
@pytest.mark.small
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_pytorch_gives_the_tokens_of_numpy(device):
    import torch

    from workers.runtimes.transformers.sampling import TorchLibrary

    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    got = run_mixed(Sampler(TorchLibrary(device)), lambda rows: torch.tensor(rows, device=device))
    for piece, expected in zip(got, run_mixed(Sampler()), strict=True):
        assert piece.token_id == expected.token_id
        assert piece.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert dict(piece.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.heavy
@pytest.mark.small
def test_rules_together_give_the_distribution_of_transformers():
    import torch
    import transformers

    row, prompt = np.random.default_rng(3).normal(0, 1.5, 60).astype(np.float32), range(0, 60, 2)
    rules = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor([[[4], 5.0]]),
            transformers.RepetitionPenaltyLogitsProcessor(1.6),
            transformers.TemperatureLogitsWarper(1.3),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.1),
        ]
    )
    expected = rules(torch.tensor([prompt]), torch.tensor(row)[None])[0].softmax(0).numpy()
    options = {"temperature": 1.3, "top_k": 20, "top_p": 0.8, "min_p": 0.1}
    options |= {"logit_bias": {4: 5.0}, "repetition_penalty": 1.6}
    tokens = extend([decoding(prompt, chance=seed, **options) for seed in range(4000)], row)
    shares = np.bincount(np.ravel(tokens), minlength=60) / 4000
    assert np.flatnonzero(shares).tolist() == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(shares, expected, atol=0.02)
