"""A generator with no framework, whose tokens are bytes, as a `python` version's model.py.

It repeats its prompt without end, and gives its end token in place of a "$". A prompt that
starts with "slow" takes 10 ms a tick, and one that starts with "raise" or "exit" soon does that.
"""

import json
import os
import time

import numpy as np

from batchline.core.data.generation import generating_signature
from workers.generation import runtime
from workers.generation.structured.dialect import ChatDialect
from workers.generation.structured.matching import GrammarCompiler
from workers.generation.token_generator import TokenGenerator

END = 256
_WORDS = {f"<0x{byte:02X}>": byte for byte in range(END)} | {"<end>": END}
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_TOKENIZER = {
    "added_tokens": [{"id": END, "content": "<end>", "special": True, **_FLAGS}],
    "decoder": {"type": "ByteFallback"},
    "model": {"type": "BPE", "vocab": _WORDS, "merges": [], "byte_fallback": True},
}


class Bytes:
    end_tokens = (END,)
    stop_strings = ()
    dialect = ChatDialect()
    compiler = GrammarCompiler(json.dumps(_TOKENIZER), end_tokens)

    def encode(self, prompt, **_):
        if not isinstance(prompt, str):
            prompt = "".join(f"{turn['role']}:{turn['content']};" for turn in prompt)
        return list(prompt.encode())

    def decode(self, tokens):
        return bytes(token for token in tokens if token != END).decode(errors="replace")


class Letters(TokenGenerator):
    signature = generating_signature(chats=True)
    vocabulary = Bytes()
    context = 20_000
    max_cache_tokens = 100_000
    caches_prefixes = True

    def __init__(self):
        self.stored = np.zeros(2 * self.max_cache_tokens, np.int64)
        self.calls = []

    def forward(self, chunks):
        self.calls = [*self.calls[-999:], [len(tokens) for *_, tokens in chunks]]
        logits = np.zeros((len(chunks), END + 1), np.float32)
        logits[:, 128:] = -30
        for row, (generation, start, tokens) in zip(logits, chunks, strict=True):
            slots = self.slots.take(generation, start + len(tokens))
            self.stored[slots[start:]] = tokens
            cached = self.stored[slots].tolist()
            size = generation.prompt_tokens
            prompt = bytes(cached[:size])
            if prompt.startswith(b"raise") and len(cached) > size + 2:
                raise RuntimeError("asked to")
            if prompt.startswith(b"exit") and len(cached) > size + 2:
                os._exit(1)
            token = prompt[len(cached) % len(prompt)]
            row[END if token == ord("$") else token] = 5
        if any(str(generation.prompt).startswith("slow") for generation, *_ in chunks):
            time.sleep(0.01)
        return logits


class Model(runtime.Rolling):
    def __init__(self):
        super().__init__(Letters())
