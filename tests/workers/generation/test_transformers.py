"""Hugging Face models against their own `generate`."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from batchline import BatchlineError
from batchline.core.config.runtime_options import TransformersOptions
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.checks import check_rows
from batchline.core.data.generation import STREAM_PARAMETER
from batchline.core.errors import InvalidInput
from tests.support.executors import run
from tests.support.generation import openai_client
from tests.support.inspected import loaded
from workers.generation.generator import Generation, Sampling
from workers.generation.runtime import Rolling

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

PROMPTS = ["A", "The sea is calm tonight, and the tide is full. " * 2, "日本語 🙂", "Once upon"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LIKE_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
# A model type, its config, and whether it rolls.
TINY = {
    "llama": (_LIKE_LLAMA, True),
    "gpt2": (_SIZES, True),
    "mistral": (_LIKE_LLAMA | {"sliding_window": 16}, True),
    "qwen3": (_LIKE_LLAMA, True),
    "bloom": (_SIZES, False),
    "t5": (
        _SIZES | {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        False,
    ),
}


def save_tiny(folder, kind):
    import tokenizers
    import torch
    import transformers

    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}>"
    tokenizer.save_pretrained(folder)
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=257, **special, **TINY[kind][0])
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    # With the usual small weights, a token hardly depends on those before it.
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)
    return folder


def auto_class(config):
    import transformers

    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def load(folder, device="cpu", **options):
    from workers.runtimes.transformers.runtime import RUNTIME

    runtime = RUNTIME(TransformersOptions(threads=1, **options), "config.json", VersionConfig())
    runtime.load(folder, device)
    return runtime.generating


def reference(source):
    """A function from a prompt or messages to `generate`'s tokens, text and log-probabilities."""
    import torch
    import transformers

    torch.set_num_threads(1)
    config = transformers.AutoConfig.from_pretrained(source)
    model = auto_class(config).from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def generate(prompt, count, **options):
        if isinstance(prompt, str):
            ids = tokenizer(prompt)["input_ids"]
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([ids])
        made = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        tokens = made.sequences[0, -len(made.logits) :].tolist()
        logprobs = [
            row[0].log_softmax(0)[t].item() for row, t in zip(made.logits, tokens, strict=True)
        ]
        return tokens, tokenizer.decode(tokens, skip_special_tokens=True), logprobs

    return generate


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.small
@pytest.mark.parametrize("kind", TINY)
def test_greedy_batch_equals_generate_on_each_prompt_alone(tmp_path, kind):
    generating, generate = load(save_tiny(tmp_path, kind), prefill_tokens=20), reference(tmp_path)
    assert isinstance(generating, Rolling) == TINY[kind][1], generating.notes
    for penalty in (1.0, 1.5):
        sampling = Sampling(24, repetition_penalty=penalty, logprobs=True)
        generations = [Generation(prompt, sampling) for prompt in PROMPTS]
        generating.generate(generations)
        for generation in generations:
            tokens, text, logprobs = generate(generation.prompt, 24, repetition_penalty=penalty)
            outputs = generation.outputs()
            assert (outputs["token_ids"].tolist(), outputs["text"].item()) == (tokens, text)
            np.testing.assert_allclose(outputs["logprobs"], logprobs, atol=2e-3)


@pytest.mark.small
def test_cache_stays_in_its_budget_and_is_freed_after_1000_requests(llama):
    from workers.generation.scheduler import Scheduler

    generator = load(llama, max_cache_tokens=300).generator
    scheduler = Scheduler(generator, 64, pytest.fail)
    generations = [
        Generation("sea " * (1 + n % 5), Sampling(1 + n % 7, temperature=1, seed=n % 35))
        for n in range(1000)
    ]
    for generation in generations:
        scheduler.add(generation)
    sizes = []
    while scheduler:
        scheduler.tick()
        sizes.append(generator.cache.nbytes)
    # Two layers' keys and values, of two heads of eight FP32 each.
    assert (max(sizes), sizes[-1]) == (300 * 2 * 2 * 2 * 8 * 4, 0)
    assert generator.cache_bytes == max(sizes)
    assert all(each.pieces == generations[n % 35].pieces for n, each in enumerate(generations))


@pytest.mark.small
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_cached_prefix_gives_the_text_of_generate(tmp_path, kind):
    generating = load(save_tiny(tmp_path, kind), prefill_tokens=40, max_cache_tokens=360)
    generate, shared = reference(tmp_path), PROMPTS[1]

    def cached(*prompts):
        generations = [Generation(p, Sampling(8, logprobs=True), owner="a") for p in prompts]
        generating.generate(generations)
        for generation in generations:
            (tokens, _, logprobs), outputs = generate(generation.prompt, 8), generation.outputs()
            assert outputs["token_ids"].tolist() == tokens
            np.testing.assert_allclose(outputs["logprobs"], logprobs, atol=2e-3)
        return [generation.cached_tokens for generation in generations]

    assert cached(shared + "A", shared + "Once upon", shared[:40] + "!" * 60) == [0, 80, 32]
    assert cached(shared + "Why?") == [80]
    assert cached("x" * 320) + cached(shared) == [0, 32]
    assert generating.generator.cache.nbytes == generating.generator.cache_bytes


@pytest.mark.small
def test_prefix_cache_can_be_turned_off(llama):
    generating = load(llama, prefix_cache=False)
    generations = [Generation(PROMPTS[1], Sampling(1), owner="a") for _ in range(2)]
    generating.generate(generations)
    assert (generations[1].cached_tokens, generating.generator.cache.nbytes) == (0, 0)


@pytest.mark.small
def test_beam_search_refuses_what_it_cannot_follow(tmp_path):
    generating = load(save_generation(save_tiny(tmp_path, "t5"), num_beams=3))
    biased = Sampling(6, logit_bias={40: 100.0})
    with pytest.raises(InvalidInput, match=r"logit_bias: .* beam search"):
        generating.generate([Generation("A", biased)])
    generating.generate([greedy := Generation("A", replace(biased, temperature=1, top_k=1))])
    assert [piece.token_id for piece in greedy.pieces] == [40] * 6


@pytest.mark.small
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_bias_and_penalty_apply_whether_or_not_the_model_rolls(tmp_path, kind):
    generating = load(save_tiny(tmp_path, kind))
    biased = Sampling(6, logit_bias={40: 100.0})
    generations = [Generation("A", s) for s in (biased, replace(biased, logit_bias={257: 1.0}))]
    generating.generate(generations)
    assert [piece.token_id for piece in generations[0].pieces] == [40] * 6
    assert "the model has no token 257" in str(generations[1].error)
    generating.generate([varied := Generation("A", Sampling(20, presence_penalty=100.0))])
    assert len({piece.token_id for piece in varied.pieces}) == len(varied.pieces) > 5


@pytest.mark.gpu
def test_gpu_gives_the_tokens_of_the_cpu(llama):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    generations = [Generation(prompt, Sampling(12), owner="a") for prompt in PROMPTS * 2]
    load(llama, "cuda:0").generate(generations)
    assert sum(generation.cached_tokens for generation in generations) == 80
    generate = reference(llama)
    for generation in generations:
        assert [piece.token_id for piece in generation.pieces] == generate(generation.prompt, 12)[0]


def check_served(stack, name, source, chats):
    stack.register(name, source if not isinstance(source, str) else f"hf:{source}")
    generate = reference(source)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": name, "max_tokens": 12, "temperature": 0}
    with openai_client(stack) as client:
        whole = client.completions.create(prompt=PROMPTS, **asked)
        assert [c.text for c in whole.choices] == [generate(p, 12)[1] for p in PROMPTS]
        chunks = client.completions.create(prompt=PROMPTS[1], stream=True, **asked)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[1].text
        if chats:
            chunks = client.chat.completions.create(messages=messages, stream=True, **asked)
            tokens, text, _ = generate(messages, 12)
            pieces = [chunk.choices[0].delta.content for chunk in chunks]
            assert ("".join(pieces), len(pieces)) == (text, len(tokens))


@pytest.mark.small
def test_tiny_model_registers_with_no_config_and_streams(stack, llama):
    check_served(stack, "tiny-llama", llama, chats=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("chat", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("distilgpt2", "distilbert/distilgpt2"),
        ("flan", "google/flan-t5-small"),
    ],
)
def test_published_model_streams_to_the_openai_client(stack, name, source):
    check_served(stack, name, source, chats=name == "chat")


@pytest.mark.timeout(900)
def test_embeddings_reach_the_openai_client(stack):
    stack.register("openai-minilm", "hf:sentence-transformers/all-MiniLM-L6-v2")
    texts = ["hello", "the sea is calm"]
    native = stack.predict("openai-minilm", *({"text": text} for text in texts)).json()["results"]
    with openai_client(stack) as client:
        for options in ({}, {"encoding_format": "float"}):
            reply = client.embeddings.create(model="openai-minilm", input=texts, **options)
            expected = [result["outputs"]["embedding"] for result in native]
            np.testing.assert_allclose([e.embedding for e in reply.data], expected, atol=1e-5)
            assert reply.usage.prompt_tokens == 3 + 6


@pytest.mark.small
def test_chat_and_embedding_models_share_a_process_in_either_order(llama, tmp_path):
    from tests.support.tiny_transformers import tiny_bert

    config = {"translator": {"name": "text-embedding", "options": {"pooling": "mean"}}}
    embedder = loaded(tiny_bert(tmp_path, "BertModel"), config)
    before = load(llama)
    executor = embedder.executor()
    vector = run(executor, {"text": "a cat"})
    after = load(llama)
    for generating in (before, after):
        assert isinstance(generating, Rolling), generating.notes
        generating.generate([generation := Generation("A", Sampling(5))])
        assert generation.outputs()["text"] == reference(llama)("A", 5)[1]
    assert run(executor, {"text": "a cat"}) == vector


@pytest.mark.small
@pytest.mark.parametrize(("kind", "kept"), [("llama", "inv_freq"), ("t5", "wo.weight")])
def test_half_precision_keeps_in_fp32_what_transformers_keeps(tmp_path, kind, kept):
    import torch
    import transformers

    def datatypes(module):
        return {n: t.dtype for n, t in [*module.named_parameters(), *module.named_buffers()]}

    config = transformers.AutoConfig.from_pretrained(save_tiny(tmp_path, kind))
    expected = datatypes(auto_class(config).from_pretrained(tmp_path, dtype=torch.float16))
    assert {dtype for name, dtype in expected.items() if name.endswith(kept)} == {torch.float32}
    served = loaded(tmp_path, {"runtime_options": {"precision": "fp16"}}).executor()
    assert datatypes(served.runtime._module) == expected


def save_generation(folder, name="generation_config.json", **keys):
    file = folder / name
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return folder


@pytest.mark.small
@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("t5", {"num_beams": 4}),
        ("t5", {"num_beams": 3, "length_penalty": 0.0, "early_stopping": True, "min_length": 4}),
        ("t5", {"num_beams": 3, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}),
        ("t5", {"encoder_repetition_penalty": 3.0}),
        ("llama", {"num_beams": 3}),
        ("llama", {"forced_eos_token_id": 0}),
        ("llama", {"min_length": 20, "sequence_bias": [[[0], 50.0]]}),
    ],
)
def test_saved_way_to_generate_gives_the_text_of_generate(tmp_path, kind, keys):
    import transformers

    save_generation(save_tiny(tmp_path, kind), **keys)
    model = auto_class(transformers.AutoConfig.from_pretrained(tmp_path)).from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    asked = [{"max_new_tokens": 10, "logprobs": True}] * len(PROMPTS)
    results = run(loaded(tmp_path).executor(), *({"prompt": p} for p in PROMPTS), parameters=asked)
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        made = model.generate(
            ids, max_new_tokens=10, return_dict_in_generate=True, output_logits=True
        )
        tokens = made.sequences[0, 1 if kind == "t5" else ids.shape[1] :].tolist()
        assert result["token_ids"] == tokens
        assert result["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        if "num_beams" in keys:
            scores = model.compute_transition_scores(
                made.sequences, made.logits, made.beam_indices, normalize_logits=True
            )
            np.testing.assert_allclose(result["logprobs"], scores[0], atol=2e-3)


@pytest.mark.small
def test_older_model_keeps_its_beams_in_its_config(tmp_path):
    def tokens():
        executor = loaded(tmp_path).executor()
        rows = [{"prompt": prompt} for prompt in PROMPTS]
        results = run(executor, *rows, parameters=[{"logprobs": True}] * len(rows))
        assert max(result["generated_tokens"] for result in results) == 11
        return [result["token_ids"] for result in results]

    save_generation(save_tiny(tmp_path, "t5"), max_length=12)
    greedy = tokens()
    save_generation(tmp_path, num_beams=4)
    searched = tokens()
    (tmp_path / "generation_config.json").unlink()
    save_generation(tmp_path, "config.json", max_length=12, num_beams=4)
    assert tokens() == searched != greedy


@pytest.mark.small
def test_version_that_was_stored_as_rolling_searches_its_beams(tmp_path):
    stored = loaded(save_tiny(tmp_path, "llama"))
    assert stored.inspection.rolling
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    items = check_rows(stored.version.signature, rows, [{"max_new_tokens": 10}] * len(rows))
    streamed = [replace(b, parameters=b.parameters | {STREAM_PARAMETER: "s"}) for b in items.blocks]

    def texts(version):
        return [row["text"].item() for row in version.executor().run(streamed).rows()]

    greedy = texts(stored)
    save_generation(tmp_path, num_beams=3)
    assert texts(stored) == texts(loaded(tmp_path)) != greedy


@pytest.mark.small
def test_saved_sampling_gives_the_defaults_and_examples_stay_repeatable(tmp_path):
    saved = {"temperature": 0.6, "top_p": 0.9, "min_p": 1.0, "max_new_tokens": 6}
    save_generation(save_tiny(tmp_path, "llama"), do_sample=True, chat_format="own", **saved)
    version = loaded(tmp_path, {"examples": [{"inputs": {"prompt": "A"}}]})
    defaults = {spec.name: spec.default for spec in version.config.signature.parameters}
    assert defaults.items() >= (saved | {"top_k": 50}).items()
    assert version.config.examples[0].parameters == {"temperature": 0}
    # At a min_p of 1, only the likeliest token is left.
    assert version.run({"prompt": "A"})[0]["text"] == reference(tmp_path)("A", 6)[1]


@pytest.mark.small
def test_saved_stop_string_ends_the_text(tmp_path):
    whole = reference(save_tiny(tmp_path, "llama"))("A", 24)[1]
    stop = next(character for character in whole[3:] if character.isascii())
    (result,) = loaded(save_generation(tmp_path, stop_strings=stop)).run({"prompt": "A"})
    assert (result["text"], result["finish_reason"]) == (whole.split(stop)[0], "stop_sequence")


@pytest.mark.small
@pytest.mark.parametrize(
    ("keys", "stored_serves"),
    [
        ({"penalty_alpha": 0.6, "top_k": 4}, False),
        ({"num_beam_groups": 2, "num_beams": 4}, False),
        ({"guidance_scale": 2}, False),
        ({"typical_p": 0.5, "do_sample": True}, True),
    ],
)
def test_other_ways_to_generate_are_refused_by_name(tmp_path, keys, stored_serves):
    stored = loaded(save_tiny(tmp_path, "llama"))
    message = f"generation_config.json: {next(iter(keys))} .*not supported"
    with pytest.raises(BatchlineError, match=message):
        loaded(save_generation(tmp_path, **keys))
    if stored_serves:
        stored.executor()
    else:
        with pytest.raises(BatchlineError, match=message):
            stored.executor()


@pytest.mark.small
def test_registration_fails_on_a_text_unlike_generates(llama, monkeypatch):
    rows = "workers.runtimes.transformers.sampling.DeviceSampler.rows"
    monkeypatch.setattr(rows, lambda _, logits: -logits.numpy())
    with pytest.raises(BatchlineError, match="would not be what transformers' generate gives"):
        loaded(llama)
