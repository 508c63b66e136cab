"""Converts a Llama with SmolLM2's tokenizer to a Q8 GGUF file."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (it gives numpy the bfloat16 that the weights are stored in)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from tests.support.tiny_gguf import write_gguf

_Q8 = gguf.GGMLQuantizationType.Q8_0


def convert(repository: str, path: Path) -> Path:
    folder = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_width = config["hidden_size"] // config["num_attention_heads"]
    for stored, values in load_file(folder / "model.safetensors").items():
        name, weights = names.get_name(stored, [".weight"]), values.astype(np.float32)
        assert name
        if ".attn_q." in name or ".attn_k." in name:
            weights = _interleaved(weights, head_width)
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, _Q8), raw_dtype=_Q8)
    write_gguf(writer, path)
    return path


def _interleaved(weights: Any, head_width: int) -> Any:
    """transformers rotates a head's row i with row i + width / 2, and llama.cpp with the next."""
    order = np.arange(len(weights)).reshape(-1, 2, head_width // 2).transpose(0, 2, 1)
    return weights[order.ravel()]


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)
