"""Checks that tokenizer_config.json asks for nothing that the tokenizer's own file does not do."""

import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from batchline.core.errors import InvalidConfig
from batchline.translators.files import find_file, read_json

FILE = "tokenizer_config.json"

_HONOURED = {"model_max_length", "max_len", "split_special_tokens", "truncation_side"}
# A tokenizer's own file records the effect of these, or they concern only padding, decoding, chats
# or where the files came from.
_HARMLESS = {
    "add_bos_token", "add_eos_token", "added_tokens_decoder", "auto_map", "backend",
    "chat_template", "clean_up_tokenization_spaces", "do_basic_tokenize", "errors", "extra_ids",
    "from_slow", "init_inputs", "is_local", "keep_accents", "legacy", "local_files_only",
    "max_length", "model_input_names", "name_or_path", "never_split", "pad_to_multiple_of",
    "pad_token_type_id", "padding", "padding_side", "processor_class", "remove_space",
    "response_schema", "return_tensors", "sp_model_kwargs", "spaces_between_special_tokens",
    "split_by_punct", "stride", "tokenizer_class", "trim_offsets", "truncation",
    "truncation_strategy", "trust_remote_code", "use_default_system_prompt", "use_fast",
    "vocab_type", "vocab_size", "unk_id", "clean_text", "wordpieces_prefix",
}  # fmt: skip
# A tokenizer saves every argument that it was loaded with, even one meant for the model or for a
# call, and never reads these.
_STRAY = {
    "device", "device_map", "dtype", "from_flax", "from_pt", "from_tf", "id2label",
    "ignore_mismatched_sizes", "is_split_into_words", "label2id", "low_cpu_mem_usage",
    "max_seq_length", "model_type", "num_labels", "pad_to_max_length", "problem_type",
    "return_attention_mask", "return_offsets_mapping", "return_token_type_ids", "torch_dtype",
    "use_cache", "use_safetensors", "verbose",
}  # fmt: skip
_KNOWN = _HONOURED | _HARMLESS | _STRAY
_NAMES_TOKENS_OR_FILES = re.compile(r".*_(tokens?|files?)")
# transformers writes each of these over the attribute of that name, in a BERT or byte-level step.
_OVERRIDES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
    "add_prefix_space": "add_prefix_space",
}


def check_tokenizer_config(folder: Path, tokenizer: Tokenizer) -> None:
    """Raise InvalidConfig for a key that is unknown, or that contradicts `tokenizer`."""
    overridden = normalizers.BertNormalizer | pre_tokenizers.ByteLevel
    steps = [
        s for s in (tokenizer.normalizer, tokenizer.pre_tokenizer) if isinstance(s, overridden)
    ]
    for key, value in read_json(find_file(folder, FILE), dict[str, Any]).items():
        if value is None or key in _KNOWN or _NAMES_TOKENS_OR_FILES.fullmatch(key):
            continue
        if key not in _OVERRIDES:
            raise _refusal(f"the key {key:.200} is unknown here, and may change how text is split")
        for step in steps:
            own = getattr(step, _OVERRIDES[key], value)
            # Accents go with the capitals, unless the step says otherwise.
            if value != (getattr(step, "lowercase", None) if own is None else own):
                raise _refusal(f"{key} is {value!s:.80}, but tokenizer.json says otherwise")


def _refusal(problem: str) -> InvalidConfig:
    return InvalidConfig(
        f"{problem}; to use the tokenizer's own file as it is, name it in the translator's "
        "options, as in `tokenizer: tokenizer.json`",
        FILE,
    )
