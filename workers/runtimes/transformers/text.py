"""Tokenizes prompts and chats for a Hugging Face model that generates text."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import transformers

from batchline.core.errors import InvalidInput
from workers.generation.generator import Prompt, input_name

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

    def encode(self, prompt: Prompt) -> list[int]:
        # A chat template writes the special tokens itself.
        plain = isinstance(prompt, str)
        text = prompt if plain else self._render(prompt)
        tokens: list[int] = self._tokenizer(text, add_special_tokens=plain)["input_ids"]
        # An id outside its table would break a GPU's context, and with it the whole batch.
        if max(tokens, default=0) >= self._size:
            raise InvalidInput("it holds a token that the model lacks", input_name(prompt))
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text

    def _render(self, messages: Prompt) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            problem = f"the model's chat template refused them: {str(error)[:300]}"
            raise InvalidInput(problem, "messages") from error
