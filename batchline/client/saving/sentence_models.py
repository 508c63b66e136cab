"""Saves a sentence-transformers model, or a cross-encoder, as safetensors."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from batchline.client.saving.hub_models import hub_config, text_inputs
from batchline.client.saving.saved_model import SavedModel, not_a_model
from batchline.client.saving.torch_modules import evaluating
from batchline.core.data.tensors import Tensors


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    if isinstance(model, SentenceTransformer):
        task, names, answer = "text-embedding", ("text",), _embed
    elif isinstance(model, CrossEncoder) and model.config.num_labels == 1:
        task, names, answer = "reranking", ("query", "text"), _rerank  # type: ignore[assignment]
    elif isinstance(model, CrossEncoder):
        task, names, answer = "text-classification", ("text", "text_pair"), _nothing  # type: ignore[assignment]
    else:
        raise not_a_model(model, "a SentenceTransformer or a CrossEncoder")
    model.save(str(folder), safe_serialization=True, create_model_card=False)
    inputs = partial(text_inputs, names)

    def answer_rows(rows: Any) -> Tensors:
        with evaluating(model):
            return answer(model, inputs(rows))

    return SavedModel(hub_config(task, takes_text=True), answer_rows, inputs)


def _embed(model: Any, inputs: Tensors) -> Tensors:
    return {"embedding": model.encode(inputs["text"].tolist(), show_progress_bar=False)}


def _rerank(model: Any, inputs: Tensors) -> Tensors:
    pairs = list(zip(inputs["query"], inputs["text"], strict=True))
    return {"score": np.asarray(model.predict(pairs, show_progress_bar=False))}


def _nothing(model: Any, inputs: Tensors) -> Tensors:
    """Give no output: `predict` gives logits by class, and the server the likeliest labels."""
    return {}
