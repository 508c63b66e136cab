"""Loads a version's tokenizer and its length limit, from the files that Hugging Face saves."""

import re
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from batchline.core.errors import InvalidConfig
from batchline.translators.files import find_file, inside, read_json, read_text
from batchline.translators.model import read_model_config
from batchline.translators.text.sentence_files import read_sentence_encoder

USUAL_MAX_TOKENS = 512
# These number positions from 2.
_LIKE_ROBERTA = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
# These read a vocab.txt too, and split text by rules of their own.
_UNLIKE_BERT = re.compile("Japanese|Bertweet|Phobert|Esm|RoFormer|RoCBert|Tapas|Cpm|Prophet")


class _TokenizerConfig(msgspec.Struct):
    model_max_length: int | float | None = None
    max_len: int | float | None = None
    truncation_side: str = "right"
    split_special_tokens: bool = False
    # The rest matter only beside a bare vocab.txt.
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[str, dict[str, Any]] = {}
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    unk_token: str | dict[str, Any] = "[UNK]"
    cls_token: str | dict[str, Any] | None = "[CLS]"
    sep_token: str | dict[str, Any] | None = "[SEP]"


def read_tokenizer_config(folder: Path) -> _TokenizerConfig:
    return read_json(find_file(folder, "tokenizer_config.json"), _TokenizerConfig)


def read_tokenizer(folder: Path, chosen: str | None) -> Tokenizer:
    """Load the tokenizer with padding and truncation off, whatever it was saved with."""
    file = (
        inside(folder, chosen, "translator.options.tokenizer")
        if chosen
        else find_file(folder, "tokenizer.json") or find_file(folder, "vocab.txt")
    )
    if file is None or not file.is_file():
        raise InvalidConfig(
            "found no tokenizer.json or vocab.txt among the version's files; "
            "tokenizer.save_pretrained(folder) writes one",
            "translator",
        )
    tokenizer = _word_piece(file) if file.suffix == ".txt" else _from_json(file)
    tokenizer.encode_special_tokens = read_tokenizer_config(folder).split_special_tokens
    return tokenizer


def _from_json(file: Path) -> Tokenizer:
    text = read_text(file)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:
        raise InvalidConfig(f"not a tokenizer: {str(error)[:300]}", file.name) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def read_max_tokens(folder: Path) -> int:
    return stated_max_tokens(folder) or USUAL_MAX_TOKENS


def stated_max_tokens(folder: Path) -> int | None:
    """Return the most tokens that the model takes, or None if none of its files says."""
    saved = read_tokenizer_config(folder)
    model = read_model_config(folder)
    positions = model.max_position_embeddings or model.n_positions
    if positions and model.model_type in _LIKE_ROBERTA:
        positions -= 2
    own = read_sentence_encoder(folder).max_seq_length or saved.model_max_length or saved.max_len
    # "No limit" is saved as a huge number, or as -1.
    limits = [int(limit) for limit in (own, positions) if limit and 0 < limit <= 2**20]
    return min(limits, default=None)


def _word_piece(file: Path) -> Tokenizer:
    """Build BERT's tokenizer from a vocab.txt, which is all that older repositories have."""
    config = file.with_name("tokenizer_config.json")
    if not config.is_file():
        raise InvalidConfig(f"needs {config.name} beside it, to say if text is cased", file.name)
    saved = read_json(config, _TokenizerConfig)
    if _UNLIKE_BERT.search(saved.tokenizer_class or ""):
        raise InvalidConfig(
            f"the tokenizer_class {saved.tokenizer_class:.200} does not split text as BERT does; "
            "add a tokenizer.json, or register the model as a python version",
            config.name,
        )
    lines = read_text(file).removesuffix("\n").split("\n")
    vocabulary = {token: number for number, token in enumerate(lines)}
    unknown, first, last = (
        str(token.get("content") if isinstance(token, dict) else token)
        for token in (saved.unk_token, saved.cls_token, saved.sep_token)
    )
    for token in (unknown, first, last):
        if token not in vocabulary:
            raise InvalidConfig(f"not a BERT vocabulary: it has no {token}", file.name)
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=saved.tokenize_chinese_chars,
        strip_accents=saved.strip_accents,
        lowercase=saved.do_lower_case,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(
        (last, vocabulary[last]), (first, vocabulary[first])
    )
    special = (unknown, first, last, "[PAD]", "[MASK]")
    tokenizer.add_special_tokens([token for token in special if token in vocabulary])
    added = read_json(file.with_name("added_tokens.json"), dict[str, int])
    described = {int(number): token for number, token in saved.added_tokens_decoder.items()}
    tokens = {number: {"content": content} for content, number in added.items()} | described
    tokenizer.add_tokens([AddedToken(**tokens[number]) for number in sorted(tokens)])
    return tokenizer
