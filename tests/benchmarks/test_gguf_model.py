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
    from transformers import pipeline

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
    library = pipeline("text-generation", MODEL, dtype=torch.float32)
    for question, row in zip(QUESTIONS, rows, strict=True):
        (reply,) = library([{"role": "user", "content": question}], do_sample=False, **parameters)
        assert row["text"].item() == reply["generated_text"][-1]["content"]
