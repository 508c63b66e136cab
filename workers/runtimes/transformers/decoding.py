"""Reads a Hugging Face model's generation config, and decides what to do with each key.

transformers ignores a key that it does not know, and so does this. Every other key is in one of the
tables below, or is refused by name.
"""

from pathlib import Path
from typing import Any

import transformers

from batchline.core.errors import InvalidConfig
from batchline.translators.files import read_json

FILE = "generation_config.json"

_TOKENS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
# Rules that only `generate` follows, so a model with one cannot run a rolling batch.
RULES = (
    "bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty", "exponential_decay_length_penalty", "forced_bos_token_id",
    "forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size", "num_beams",
    "remove_invalid_values", "sequence_bias", "suppress_tokens",
)  # fmt: skip
_OF_BEAMS = ("early_stopping", "length_penalty", "renormalize_logits")
# These become the parameters' defaults, or end a text.
_DEFAULTS = (
    "do_sample", "max_length", "max_new_tokens", "min_p", "repetition_penalty", "stop_strings",
    "temperature", "top_k", "top_p",
)  # fmt: skip
# Ways to sample that are not supported, and that matter only with `do_sample`.
_OF_SAMPLING = ("epsilon_cutoff", "eta_cutoff", "top_h", "typical_p")
# These choose how fast the text comes, or what is returned beside it.
_HARMLESS = (
    "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind",
    "cache_config", "cache_implementation", "compile_config", "continuous_batching_config",
    "disable_compile", "is_assistant", "low_memory", "max_cache_len", "max_matching_ngram_size",
    "max_time", "num_assistant_tokens", "num_assistant_tokens_schedule", "num_return_sequences",
    "output_attentions", "output_hidden_states", "output_logits", "output_scores",
    "prefill_chunk_size", "prompt_lookup_num_tokens", "return_dict_in_generate", "speculation_type",
    "target_lookbehind", "transformers_version", "use_cache", "use_mtp",
)  # fmt: skip
# The value that asks for nothing, where that is not null, false, 0 or empty.
_NEUTRAL = {
    "encoder_repetition_penalty": 1, "guidance_scale": 1, "length_penalty": 1, "max_length": 20,
    "num_beam_groups": 1, "num_beams": 1, "repetition_penalty": 1, "temperature": 1, "top_k": 50,
    "top_p": 1, "typical_p": 1,
}  # fmt: skip


class SavedDecoding:
    """The keys of a model's generation config that change how it generates.

    Creating one raises InvalidConfig if such a key is not supported.
    """

    def __init__(self, module: Any, folder: Path) -> None:
        # Older models keep these keys in config.json, where transformers still looks for them.
        self._file = FILE if (folder / FILE).is_file() else "config.json"
        self._continues = not module.config.is_encoder_decoder
        saved = read_json(folder / self._file, dict[str, Any])
        if saved.get("force_bos_token_to_be_generated"):
            saved["forced_bos_token_id"] = saved.get("bos_token_id")
        tokens = {key: getattr(module.generation_config, key) for key in _TOKENS}
        known = transformers.GenerationConfig().to_dict()
        self._asked = {
            key: value
            for key, value in (tokens | saved).items()
            if key in known and not key.startswith("_") and _asks(key, value)
        }
        accounted = {*_TOKENS, *RULES, *_OF_BEAMS, *_DEFAULTS, *_OF_SAMPLING, *_HARMLESS}
        if "do_sample" in self._asked:
            # Sampling takes the place of a contrastive search.
            accounted.add("penalty_alpha")
        if others := sorted(self._asked.keys() - accounted):
            raise self._refusal(others[0])

    def check_sampling(self) -> None:
        """Refuse a way to sample that is not supported. A stored version has its own defaults."""
        for key in (*_OF_SAMPLING, "num_beams") if "do_sample" in self._asked else ():
            if key in self._asked:
                raise self._refusal(f"{key} with do_sample")

    def for_generate(self) -> Any:
        """Return the config for `generate`, without what an item's parameters decide."""
        keys = (*_TOKENS, *RULES, *(_OF_BEAMS if "num_beams" in self._asked else ()))
        return transformers.GenerationConfig(
            **{k: self._asked[k] for k in keys if k in self._asked}
        )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        stops = self._asked.get("stop_strings", ())
        return (stops,) if isinstance(stops, str) else tuple(filter(None, stops))

    def defaults(self, max_new_tokens: int) -> dict[str, Any]:
        """Return the parameters' defaults. A saved length counts only below `max_new_tokens`."""
        asked = self._asked
        # A causal model's `max_length` counts the prompt, so it says nothing of the new tokens.
        length = 0 if self._continues else asked.get("max_length", 1) - 1
        defaults = {
            "max_new_tokens": min(
                asked.get("max_new_tokens", length) or max_new_tokens, max_new_tokens
            ),
            "repetition_penalty": asked.get("repetition_penalty", 1),
        }
        if "do_sample" in asked:
            defaults |= {k: asked.get(k, _NEUTRAL[k]) for k in ("temperature", "top_k", "top_p")}
            defaults["min_p"] = asked.get("min_p", 0)
        return defaults

    def _refusal(self, what: str) -> InvalidConfig:
        return InvalidConfig(
            f"{what} is not supported; remove it from the file to generate without it, or "
            "register the model as a python version",
            self._file,
        )


def _asks(key: str, value: Any) -> bool:
    if value is None:
        return False
    if key.endswith("_token_id"):
        return True
    return bool(value != _NEUTRAL[key] if key in _NEUTRAL else value)
