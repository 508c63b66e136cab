"""Saves a sentence-transformers model, or a cross-encoder, as safetensors."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from batchline.client.saving.hub_models import hub_config, text_inputs
from batchline.client.saving.saved_model import SavedModel, not_a_model
from batchline.client.saving.torch_modules import evaluating, in_full_precision
from batchline.core.data.tensors import Tensors

_INPUTS = {
    "text-embedding": ("text",),
    "reranking": ("query", "text"),
    "text-classification": ("text", "text_pair"),
}


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    if isinstance(model, SentenceTransformer):
        task = "text-embedding"
    elif isinstance(model, CrossEncoder):
        task = "reranking" if model.config.num_labels == 1 else "text-classification"
    else:
        raise not_a_model(model, "a SentenceTransformer or a CrossEncoder")
    model.save(str(folder), safe_serialization=True, create_model_card=False)
    inputs = partial(text_inputs, _INPUTS[task])

    def answer(rows: Any) -> Tensors:
        # For several labels, `predict` gives each one's logit, and the server the likeliest.
        if task == "text-classification" or not in_full_precision(model):
            return {}
        columns = [texts.tolist() for texts in inputs(rows).values()]
        with evaluating(model):
            if task == "text-embedding":
                return {"embedding": model.encode(columns[0], show_progress_bar=False)}
            pairs = list(zip(*columns, strict=True))
            return {"score": np.asarray(model.predict(pairs, show_progress_bar=False))}

    return SavedModel(hub_config(task, takes_text=True), answer, inputs)
