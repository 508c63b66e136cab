"""Tokenizes prompts and chats for a Hugging Face model that generates text."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from batchline.core.errors import InvalidInput
from workers.generation.generator import Prompt, input_name
from workers.generation.structured.dialect import ChatDialect, Json, recognise
from workers.generation.structured.matching import GrammarCompiler

_USUAL_CONTEXT = 2048


class ChatTokenizer:
    """A generating model's tokenizer, with its chat template, end tokens and context length."""

    def __init__(self, folder: Path, module: Any, stop_strings: Sequence[str]) -> None:
        self.stop_strings = stop_strings
        self._tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=module.config, local_files_only=True, trust_remote_code=False
        )
        self._size = module.get_input_embeddings().num_embeddings
        self.chats = bool(tokenizer.chat_template)
        ends = module.generation_config.eos_token_id
        self.end_tokens: Collection[int] = {ends} if isinstance(ends, int) else set(ends or ())
        config = module.config.get_text_config()
        # "No limit" is saved as a huge number.
        limits = [getattr(config, "max_position_embeddings", 0), tokenizer.model_max_length]
        self.context: int = next((n for n in limits if n and 0 < n < 2**30), _USUAL_CONTEXT)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self.compiler = GrammarCompiler(backend.to_str() if backend else "", self.end_tokens)
        self.dialect = ChatDialect()
        if self.chats:
            added = tokenizer.get_added_vocab()
            self.dialect = recognise(str(tokenizer.chat_template), self._render, added)
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._control = re.compile("|".join(map(re.escape, [*special, *self.dialect.tokens])))

    def encode(self, prompt: Prompt, **variables: Any) -> list[int]:
        tokens: list[int]
        if isinstance(prompt, str):
            tokens = self._tokenizer(prompt)["input_ids"]
        else:
            tokens = self._encode_chat(prompt, variables)
        # An id outside its table would break a GPU's context, and with it the whole batch.
        if max(tokens, default=0) >= self._size:
            raise InvalidInput("it holds a token that the model lacks", input_name(prompt))
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _render(self, messages: list[Json], tools: list[Json] | None) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tools, tokenize=False))

    def _encode_chat(self, messages: list[Json], variables: Json) -> list[int]:
        """Return a chat's tokens, of which only those that the template writes are control tokens.

        Otherwise a message or a tool's result could spell the end of its turn, and forge others.
        """
        # transformers keeps them out of the values, but not out of the keys.
        for key in _keys([messages, variables]):
            if (found := self._control.search(key)) and found[0]:
                problem = f"a key in a call or a tool spells the control token {found[0]}"
                raise InvalidInput(problem, "messages")
        try:
            tokens: list[int] = self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=True,
                return_dict=False,
                sanitize_control_tokens=True,
                **variables,
            )
        except Exception as error:
            problem = f"the model's chat template refused them: {str(error)[:300]}"
            raise InvalidInput(problem, "messages") from error
        return tokens


def _keys(value: Any) -> Iterator[str]:
    """Yield the keys of every object in a JSON value."""
    left = [value]
    while left:
        if isinstance(value := left.pop(), dict):
            yield from value
            left += value.values()
        elif isinstance(value, list):
            left += value
