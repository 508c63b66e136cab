"""The benchmark's conversion, judged by transformers."""

from contextlib import closing

import pytest

from tests.support.inspected import inspected
from workers.environments.llama_server import provide_server
from workers.environments.steps import Steps
from workers.lifecycle.examples import example_items
from workers.processes.instance import ProcessInstance

QUESTIONS = ["What is the capital of France?", "Count from 1 to 10.", "Who wrote Hamlet?"]


@pytest.mark.heavy
def test_the_converted_model_gives_transformers_greedy_text(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.gguf import MODEL
    from benchmarks.gguf_model import convert

    provide_server("cpu", Steps(print))
    parameters = {"max_new_tokens": 12}
    examples = [
        {"inputs": {"messages": [["user", q]]}, "parameters": parameters} for q in QUESTIONS
    ]
    config = {"runtime": "gguf", "runtime_options": {"context_tokens": 256}, "examples": examples}
    version = inspected(convert(MODEL, tmp_path / "model.gguf"), config).version
    with closing(ProcessInstance(version, tmp_path, "cpu", None, 1)) as instance:
        rows = instance.run(example_items(version.signature, version.config.examples).blocks).rows()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, gaps = AutoTokenizer.from_pretrained(MODEL), []
    for question, row in zip(QUESTIONS, rows, strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        made = tokenizer.encode(row["text"].item())
        assert len(prompt) == row["prompt_tokens"]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + made])).logits[0, len(prompt) - 1 : -1]
        gaps += (logits.max(1).values - logits[range(len(made)), made]).tolist()
    # Q8 may decide a near tie otherwise.
    assert max(gaps) < 0.5
    assert gaps.count(0) >= 0.9 * len(gaps) > 20
