"""Reads the settings that sentence-transformers saves beside a model.

Each struct lists every key of its file that is honoured or changes no answer. With `strict`, as at
registration, any other key is refused.
"""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from batchline.core.errors import InvalidConfig
from batchline.translators.files import find_file, read_json

T = TypeVar("T", bound=msgspec.Struct)

MODEL_FILE = "config_sentence_transformers.json"
# Early releases named the encoder's file after its family.
ENCODER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Arguments for transformers that choose only where, and how fast, a model runs.
_HARMLESS_ARGUMENTS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation"}
_TEXT_OUTPUTS = ("last_hidden_state", "logits")


class SentenceModel(msgspec.Struct):
    """The settings of a sentence-transformers model as a whole."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, msgspec.Meta(ge=1)] | None = None
    activation_fn: str | None = None
    # These change no answer, beyond rounding.
    version: Any = msgspec.field(default=None, name="__version__")
    requirements: Any = None
    similarity_fn_name: Any = None
    keep_in_fp32_modules: Any = None

    @property
    def prompt(self) -> str:
        """Return the text that the library puts before a text, or before the first of a pair."""
        return self.prompts.get(self.default_prompt_name or "") or ""


class SentenceEncoder(msgspec.Struct):
    """The settings of a sentence-transformers model's first step, the transformer."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    # These are supported only as the library sets them by default.
    transformer_task: str = "feature-extraction"
    module_output_name: str = "token_embeddings"
    modality_config: dict[str, dict[str, Any]] = {}
    tokenizer_name_or_path: str | None = None
    processing_kwargs: dict[str, Any] | None = None
    model_args: dict[str, Any] | None = None
    model_kwargs: dict[str, Any] | None = None
    config_args: dict[str, Any] | None = None
    config_kwargs: dict[str, Any] | None = None
    tokenizer_args: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None
    # These change nothing that `encode` or `predict` gives.
    backend: Any = None
    unpad_inputs: Any = None
    query_length: Any = None
    document_length: Any = None
    query_expansion: Any = None

    def unsupported_keys(self) -> list[str]:
        text = self.modality_config.get("text", {})
        changed = {
            "transformer_task": self.transformer_task
            not in ("feature-extraction", "sequence-classification"),
            "module_output_name": self.module_output_name not in ("token_embeddings", "scores"),
            # With `message`, the library passes each text through a chat template.
            "modality_config": "message" in self.modality_config
            or text.get("method", "forward") != "forward"
            or text.get("method_output_name", "logits") not in _TEXT_OUTPUTS,
            "tokenizer_name_or_path": bool(self.tokenizer_name_or_path),
        }
        for key in self.__struct_fields__:
            if key.endswith("args"):
                changed[key] = bool(set(getattr(self, key) or ()) - _HARMLESS_ARGUMENTS)
        return [key for key, differs in changed.items() if differs]


def read_sentence_model(folder: Path, strict: bool = False) -> SentenceModel:
    saved = read_settings(find_file(folder, MODEL_FILE), SentenceModel, strict)
    if saved.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise unsupported(f"the model_type {saved.model_type}", MODEL_FILE)
    return saved


def read_sentence_encoder(folder: Path, strict: bool = False) -> SentenceEncoder:
    file = next(filter(None, (find_file(folder, name) for name in ENCODER_FILES)), None)
    saved = read_settings(file, SentenceEncoder, strict)
    if file and (keys := saved.unsupported_keys()):
        raise unsupported(f"the value of {keys[0]}", file.name)
    return saved


def read_settings(file: Path | None, kind: type[T], strict: bool, place: str = "") -> T:
    """Parse a JSON file as `kind`. With `strict`, refuse a key that `kind` lacks."""
    if strict and file:
        for key, value in read_json(file, dict[str, Any]).items():
            if key not in kind.__struct_encode_fields__ and value is not None:
                raise InvalidConfig(
                    f"the key {key:.200} is unknown here, and may change the answers; remove it "
                    "if it does not, or register the model as a python version",
                    place or file.name,
                )
    return read_json(file, kind)


def unsupported(what: str, place: str) -> InvalidConfig:
    problem = f"{what:.300} is not supported here; register the model as a python version"
    return InvalidConfig(problem, place)
