"""Hugging Face models against their own `generate`."""

import numpy as np
import pytest

from batchline.core.config import VersionConfig
from batchline.core.runtime_options import TransformersOptions
from tests.support.executors import run
from tests.support.generation import openai_client
from tests.support.inspected import loaded
from workers.rolling.generator import Generation, Sampling
from workers.rolling.runtime import Rolling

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
    from workers.runtimes.transformers import RUNTIME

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
    from workers.rolling.scheduler import Scheduler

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
    assert all(each.pieces == generations[n % 35].pieces for n, each in enumerate(generations))


@pytest.mark.gpu
def test_gpu_gives_the_tokens_of_the_cpu(llama):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    generations, generate = [Generation(p, Sampling(12)) for p in PROMPTS], reference(llama)
    load(llama, "cuda:0").generate(generations)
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
