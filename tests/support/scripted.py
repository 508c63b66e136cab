"""A chat model with no framework, which writes what its last message says, as far as it may.

In a script, «x» is the control token x. Its templates write calls as each family's do.
"""

import json
import re

import numpy as np
import tokenizers

from batchline.core.data.generation import generating_signature
from workers.generation.structured.dialect import recognise
from workers.generation.structured.matching import GrammarCompiler
from workers.generation.token_generator import TokenGenerator

# Tokens that reach over the edge of a marker, a head or the arguments.
MERGES = [('"', ":"), ("{", '"'), ("Ġ", '{"'), ("}", "}"), ('"', "}}"), (">", "Ċ"), (".", "<")]


def _hermes(calls):
    return "\n".join(f"«<tool_call>»\n{json.dumps(c['function'])}\n«</tool_call>»" for c in calls)


def _llama(calls):
    (function,) = [call["function"] for call in calls]
    return json.dumps({"name": function["name"], "parameters": function["arguments"]})


def _mistral_list(calls):
    return "«[TOOL_CALLS]»" + json.dumps([c["function"] | {"id": c["id"]} for c in calls])


def _mistral(calls, ids=False):
    return "".join(
        f"«[TOOL_CALLS]»{c['function']['name']}{('«[CALL_ID]»' + c['id']) * ids}"
        f"«[ARGS]»{json.dumps(c['function']['arguments'])}"
        for c in calls
    )


# How a family writes calls, its special tokens, and its other added tokens.
FAMILIES = {
    "qwen": (_hermes, [], ["<tool_call>", "</tool_call>", "<think>", "</think>"]),
    "hermes-in-text": (_hermes, [], []),
    "llama": (_llama, ["<|python_tag|>"], []),
    "mistral-list": (_mistral_list, ["[TOOL_CALLS]"], []),
    "mistral": (_mistral, ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], []),
    "mistral-ids": (lambda c: _mistral(c, True), ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"], []),
    "no-tools": (None, [], []),
    "other-calls": (lambda c: f"«<tool_call>»<function={c}>", [], ["<tool_call>", "</tool_call>"]),
}


def make_tokenizer(special, added):
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    model = tokenizers.models.BPE({word: at for at, word in enumerate(words)}, MERGES)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", *special])
    tokenizer.add_tokens(added)
    return tokenizer


class Words:
    stop_strings = ()

    def __init__(self, family, opening):
        self.write, special, added = FAMILIES[family]
        self.opening = opening
        self.tokenizer, self.plain = make_tokenizer(special, added), make_tokenizer([], [])
        self.added = {word: self.tokenizer.token_to_id(word) for word in special + added}
        self.end_tokens = (self.tokenizer.token_to_id("<end>"),)
        self.compiler = GrammarCompiler(self.tokenizer.to_str(), self.end_tokens)
        source = "</think>" if family == "hermes-in-text" else ""
        self.dialect = recognise(source, lambda *a: re.sub("[«»]", "", self.render(*a)), self.added)

    def render(self, messages, tools=None):
        text = json.dumps(tools) if tools and self.write else ""
        for message in messages:
            calls = message.get("tool_calls") if self.write else None
            text += f"{message['role']}:{message['content']}{self.write(calls) if calls else ''};"
        return text + self.opening

    def split(self, text):
        """The tokens of a script."""
        parts = re.split(f"«({'|'.join(map(re.escape, self.added)) or '«'})»", text)
        return [
            token
            for at, part in enumerate(parts)
            for token in (
                [self.added[part]] if at % 2 else self.plain.encode(re.sub("[«»]", "", part)).ids
            )
        ]

    def encode(self, prompt, tools=None, **_):
        self.rendered = prompt if isinstance(prompt, str) else self.render(prompt, tools)
        return self.split(self.rendered)

    def decode(self, tokens):
        return self.tokenizer.decode(tokens)


class Scripted(TokenGenerator):
    """It likes best the longest token that goes on with its script, and then those that end JSON.

    Its logits are wider than its tokenizer, and the tokens past that are the next best.
    """

    signature = generating_signature(chats=True)
    context = max_cache_tokens = 1_000_000
    prefill_tokens = 100_000

    def __init__(self, family, opening=""):
        self.vocabulary = Words(family, opening)

    def forward(self, chunks):
        words = self.vocabulary
        size = words.tokenizer.get_vocab_size()
        names = [words.tokenizer.id_to_token(token) for token in range(size)]
        logits = np.zeros((len(chunks), size + 40), np.float32)
        logits[:, size:] = 9
        for rank, name in enumerate(["<end>", '"', "}", "]", "1", "o"]):
            logits[:, names.index(name)] = 8 - rank
        for row, (generation, *_) in zip(logits, chunks, strict=True):
            prompt = generation.prompt
            script = words.split(prompt if isinstance(prompt, str) else prompt[-1]["content"])
            wanted, written = (
                "".join(f"⟦{t}⟧" if t >= words.end_tokens[0] else names[t] for t in tokens)
                for tokens in (
                    [*script, *words.end_tokens],
                    generation.state.tokens[generation.prompt_tokens :],
                )
            )
            for token, name in enumerate(names if wanted.startswith(written) else ()):
                name = f"⟦{token}⟧" if token >= words.end_tokens[0] else name
                if wanted.startswith(name, len(written)):
                    row[token] = 10 + len(name)
        return logits
