"""Saves a transformers model or pipeline as safetensors, with its tokenizer or image processor."""

from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from batchline.client.saving.hub_models import audio_inputs, hub_config, image_inputs, text_inputs
from batchline.client.saving.saved_model import SavedModel, cause_of, not_a_model
from batchline.client.saving.torch_modules import evaluating, in_full_precision
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig

# The pipelines that add no step of their own to the model, and the task that serves each.
_TASKS = {
    "TextClassificationPipeline": "text-classification",
    "TokenClassificationPipeline": "token-classification",
    "FeatureExtractionPipeline": "text-embedding",
    "TextGenerationPipeline": "text-generation",
    "Text2TextGenerationPipeline": "text-generation",
    "ImageClassificationPipeline": "image-classification",
    "ImageFeatureExtractionPipeline": "image",
    "ObjectDetectionPipeline": "object-detection",
    "AutomaticSpeechRecognitionPipeline": "automatic-speech-recognition",
}
# The translators' default `top_k`.
_TOP_K = 5


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    """Save a pipeline, a model, or a pair of a model and its tokenizer or image processor."""
    task = None
    preparer: Any = None
    if isinstance(model, tuple):
        model, preparer = model
    elif isinstance(model, transformers.Pipeline):
        if not (task := _TASKS.get(type(model).__name__)):
            tasks = ", ".join(dict.fromkeys(_TASKS.values()))
            raise not_a_model(model, f"a pipeline for one of {tasks}, or a python version")
        preparer = model.image_processor if model.tokenizer is None else model.tokenizer
        model = model.model
    if not isinstance(model, transformers.PreTrainedModel):
        raise not_a_model(model, "a transformers model or pipeline")
    if not type(model).__module__.startswith("transformers."):
        raise InvalidConfig(
            f"{type(model).__name__} is not one of transformers' own classes, and the server "
            "would run it without its code; serve it as a python version"
        )
    # A speech model too needs only its tokenizer.
    takes_text = model.main_input_name in ("input_ids", "input_features")
    preparer = _loaded_with(model, takes_text) if preparer is None else preparer
    preparer = getattr(preparer, "tokenizer" if takes_text else "image_processor", preparer)
    if not hasattr(preparer, "save_pretrained"):
        raise not_a_model(preparer, "a tokenizer or an image processor beside the model")
    model.save_pretrained(folder)
    preparer.save_pretrained(folder)
    names = ("prompt",) if model.can_generate() else ("text", "text_pair")
    inputs = partial(text_inputs, names) if takes_text else image_inputs
    if model.main_input_name == "input_features":
        inputs = audio_inputs

    def answer(rows: Any) -> Tensors:
        kind = type(model).__name__
        classifies = kind.endswith(("SequenceClassification", "ImageClassification"))
        if not (classifies and in_full_precision(model)):
            return {}
        with evaluating(model):
            return _classify(model, preparer, inputs(rows))

    return SavedModel(hub_config(task, takes_text), answer, inputs)


def _loaded_with(model: Any, takes_text: bool) -> Any:
    """Return the tokenizer or image processor of the folder or repository that a model is from."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    kind: Any = transformers.AutoTokenizer if takes_text else AutoImageProcessor
    remedy = f"register the pair (model, {'tokenizer' if takes_text else 'image_processor'})"
    source = {
        "pretrained_model_name_or_path": model.name_or_path,
        "revision": getattr(model.config, "_commit_hash", None) or "main",
        "trust_remote_code": False,
    }
    if not model.name_or_path:
        raise InvalidConfig(f"the model does not say how its inputs are prepared; {remedy}")
    try:
        preparer = kind.from_pretrained(**source)
        original = transformers.AutoConfig.from_pretrained(**source)
    except (OSError, ValueError) as error:
        raise InvalidConfig(f"{cause_of(error)}; {remedy}") from error
    if getattr(original, "vocab_size", 0) != getattr(model.config, "vocab_size", 0):
        raise InvalidConfig(f"the model's vocabulary has changed since it was loaded; {remedy}")
    # Without a tokenizer's files, transformers makes one that knows only its special tokens.
    if takes_text and len(preparer) <= len(preparer.all_special_tokens):
        raise InvalidConfig(f"{model.name_or_path} has no tokenizer; {remedy}")
    return preparer


def _classify(model: Any, preparer: Any, inputs: Tensors) -> Tensors:
    """Return the pipeline's scores. Labels are left out, since rounding can swap a near tie."""
    pipeline: Any = partial(transformers.pipeline, model=model, device=model.device)
    if "image" in inputs:
        from PIL import Image

        classify = pipeline("image-classification", image_processor=preparer)
        rows: list[Any] = [Image.open(BytesIO(file)) for file in inputs["image"]]
    else:
        classify = pipeline("text-classification", tokenizer=preparer)
        rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    found = [classify(row, top_k=_TOP_K) for row in rows]
    return {"scores": np.array([[entry["score"] for entry in row] for row in found])}
