"""Reads a Whisper model's special tokens and languages from its files."""

from pathlib import Path
from typing import Any

import msgspec
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from batchline.core.errors import InvalidConfig, InvalidInput
from batchline.translators.files import read_json
from workers.runtimes.transformers.decoding import FILE
from workers.runtimes.transformers.files import LOCAL
from workers.runtimes.transformers.speech.choosing import Rules

# The English-only checkpoints have one token less than the others.
_MULTILINGUAL_TOKENS = 51_865
# Far more than the tokens that are kept of a prompt can spell.
_PROMPT_CHARACTERS = 8192


class _Saved(msgspec.Struct):
    """The keys of a generation config that are followed."""

    is_multilingual: bool | None = None
    language: str | None = None
    suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: int | None = None


class Vocabulary:
    """A Whisper model's tokenizer, and the tokens that tell the model what to do."""

    def __init__(self, folder: Path, config: Any) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, **LOCAL)
        self._ids = ids = self._tokenizer.get_vocab()
        if "<|notimestamps|>" not in ids:
            raise InvalidConfig("found no tokenizer; processor.save_pretrained(folder) writes one")
        saved = read_json(folder / (FILE if (folder / FILE).is_file() else "config.json"), _Saved)
        self._multilingual = saved.is_multilingual
        if self._multilingual is None:
            self._multilingual = config.vocab_size >= _MULTILINGUAL_TOKENS
        known = [code for code in LANGUAGES if f"<|{code}|>" in ids]
        # The token of each language, by its code.
        self.languages = {c: ids[f"<|{c}|>"] for c in (known if self._multilingual else ["en"])}
        # The language that the model was saved for, if any.
        self.language = _code(saved.language) if self._multilingual else "en"
        if self.language and self.language not in self.languages:
            raise InvalidConfig(f"language: the model has no {saved.language!r}", FILE)
        self.start: int = ids["<|startoftranscript|>"]
        self.no_speech: int = ids["<|notimestamps|>"] - 1
        self.rules = Rules(
            end=ids["<|endoftext|>"],
            first_time=ids["<|notimestamps|>"] + 1,
            suppressed=[token for token in saved.suppress_tokens or () if token >= 0],
            latest_start=saved.max_initial_timestamp_index,
            max_tokens=config.max_target_positions,
        )

    def prompt(self, text: str) -> list[int]:
        """Return the tokens that give the model the end of `text` as what was said before."""
        if not (text := text.strip()[-_PROMPT_CHARACTERS:]):
            return []
        tokens = self._tokenizer.encode(f" {text}", add_special_tokens=False)
        if (top := max(tokens)) >= self.rules.end:
            special = self._tokenizer.convert_ids_to_tokens(top)
            raise InvalidInput(f"it holds the special token {special}", "parameters.prompt")
        return [self._ids["<|startofprev|>"], *tokens[1 - self.rules.max_tokens // 2 :]]

    def task(self, language: str) -> list[int]:
        """Return the tokens that ask for a transcript in this language."""
        if not self._multilingual:
            return [self.start]
        return [self.start, self.languages[language], self._ids["<|transcribe|>"]]

    def text(self, tokens: list[int]) -> str:
        words = [token for token in tokens if token < self.rules.end]
        return str(self._tokenizer.backend_tokenizer.decode(words))


def language_name(code: str) -> str:
    return str(LANGUAGES.get(code, ""))


def _code(language: str | None) -> str:
    """Return the code of a language that is saved as `hindi`, `hi` or `<|hi|>`."""
    name = (language or "").lower().strip("<|>")
    return str(TO_LANGUAGE_CODE.get(name, name))
