"""Suggests a signature, translator and examples, so that a Hugging Face model needs no config.

The built-in translators do not use transformers, so each suggestion is checked against the
library's own tokenizer or image processor. A model that they would prepare differently is refused.
"""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from batchline.core.config.options import parse_options
from batchline.core.config.version_config import STACK, Choice, Example
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import InvalidConfig
from batchline.translators.model import read_labels
from batchline.translators.options import ImageOptions
from batchline.translators.text.sentence_files import read_sentence_model
from batchline.translators.text.tokenizer import (
    read_max_tokens,
    read_tokenizer,
    read_tokenizer_config,
)
from batchline.translators.vision.pixels import Pixels
from batchline.translators.vision.preprocessor import (
    COMPLETE,
    FILE,
    preprocessor_options,
    unsupported,
)
from workers.runtimes.base import ArtifactTensor, BuiltIn, Description
from workers.runtimes.transformers.files import LOCAL
from workers.runtimes.transformers.tasks import TaskSpec

_TEXTS = ("Ada Lovelace lived in London.", "The café's NEW menu is good, if a bit costly!")


def describe_text_model(task: TaskSpec, folder: Path, model: Any, runtime: BuiltIn) -> Description:
    """Describe a loaded model that takes token ids. `model` is its transformers config."""
    chosen = runtime.config.translator or Choice(task.name)
    has_types = getattr(model, "type_vocab_size", 0) > 1
    if chosen.name == task.name and "tokenizer" not in chosen.options:
        has_types = "token_type_ids" in _compare_tokenizers(folder, model)
    # An id outside its table would break a GPU's context, and with it the whole batch.
    tops = {"input_ids": model.get_text_config().vocab_size - 1, "attention_mask": 1}
    if has_types and getattr(model, "type_vocab_size", 0):
        tops["token_type_ids"] = model.type_vocab_size - 1
    inputs = tuple(ArtifactTensor(name, "INT64", (-1, -1), 0, top) for name, top in tops.items())

    sample = {name: np.array([1, 1, 1]) for name in ("input_ids", "attention_mask")}
    # A model that classifies by its last token, such as BART, insists on finding it.
    if isinstance(last := getattr(model, "eos_token_id", None), int):
        sample["input_ids"] = np.array([3, 3, last])
    trial = runtime.predict({name: array[np.newaxis] for name, array in sample.items()})
    outputs = tuple(
        ArtifactTensor(name, "FP32", (*[-1] * (array.ndim - 1), array.shape[-1]))
        for name, array in trial.items()
    )
    side = "start" if read_tokenizer_config(folder).truncation_side == "left" else "end"
    # This refuses a kind of sentence-transformers model that no task serves.
    read_sentence_model(folder)
    options: dict[str, Any] = {"truncation": side if task.truncates else "error"}
    options |= task.translator_options(folder, model)
    other = task.example_inputs(options | chosen.options)
    if task.has_labels:
        options |= _unsaved_labels(folder, model)
    # A model that takes few tokens must not fail on examples that it never chose.
    short = (chosen.options.get("max_tokens") or read_max_tokens(folder)) < 64
    parameters = {"truncation": side} if short else {}
    pad = getattr(model, "pad_token_id", None)
    return Description(
        inputs,
        outputs,
        Choice(task.name, options),
        Choice("pad", {"values": {"input_ids": pad}} if pad and pad > 0 else {}),
        tuple(Example({"text": text, **other}, parameters=parameters) for text in _TEXTS),
    )


def describe_image_model(task: TaskSpec, folder: Path, model: Any, runtime: BuiltIn) -> Description:
    """Describe a loaded model that takes pixels. `model` is its transformers config."""
    chosen = runtime.config.translator or Choice(task.name)
    depth = getattr(model, "num_channels", 3)
    pixels = TensorSpec("pixel_values", "FP32", (depth, -1, -1))
    options: dict[str, Any] = {}
    side = getattr(model, "image_size", 224)
    sample = np.zeros((depth, *(side if isinstance(side, list | tuple) else [side] * 2)), "float32")
    if chosen.name == task.name and not chosen.options.keys() >= COMPLETE:
        options = _compare_processors(folder, pixels)
    options |= task.translator_options(folder, model)
    if task.has_labels:
        options |= _unsaved_labels(folder, model)
    trial = runtime.predict({pixels.name: sample[np.newaxis]})
    return Description(
        (ArtifactTensor(pixels.name, "FP32", (-1, *pixels.shape)),),
        tuple(
            ArtifactTensor(name, "FP32", (-1, *array.shape[1:])) for name, array in trial.items()
        ),
        Choice(task.name, options),
        # Convolutions see padding, whatever the mask says.
        STACK,
        tuple(Example({"image": {"b64": _picture(colour)}}) for colour in ("orange", "teal")),
    )


def _compare_tokenizers(folder: Path, model: Any) -> list[str]:
    """Check our tokenizer against the library's, and return the names of its inputs."""
    ours = read_tokenizer(folder, None)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, config=model, **LOCAL)
    for texts in (_TEXTS[:1], _TEXTS):
        expected, got = theirs(*texts), ours.encode(*texts)
        types = expected.get("token_type_ids", got.type_ids)
        if (expected["input_ids"], types) != (got.ids, got.type_ids):
            raise InvalidConfig(
                f"{type(theirs).__name__} splits text otherwise than the tokenizer's file says; "
                "load it with AutoTokenizer and call save_pretrained(folder) to write that file "
                "anew, or name the file here to use it as it is",
                "translator.options.tokenizer",
            )
    return list(expected)


def _compare_processors(folder: Path, pixels: TensorSpec) -> dict[str, Any]:
    """Return translator options that are checked to do what the library's image processor does."""
    if not (folder / FILE).is_file():
        raise InvalidConfig("not found; set the translator's resize, scale, mean and std", FILE)
    theirs = AutoImageProcessor.from_pretrained(folder, backend="pil", **LOCAL)
    settings = theirs.to_dict()
    options = preprocessor_options(settings | {"resample": int(settings.get("resample", 2))})
    ours = Pixels(parse_options(options, ImageOptions, FILE), folder, Signature((pixels,)))
    for shape in ((97, 130, 3), (301, 83, 3)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        expected = np.asarray(theirs(image)["pixel_values"][0])
        got = ours(_png(image))[0][pixels.name]
        if got.shape != expected.shape or not np.allclose(got, expected, atol=1e-4):
            raise unsupported(f"a step of {type(theirs).__name__}")
    return options


def _unsaved_labels(folder: Path, model: Any) -> dict[str, Any]:
    """Return the option `labels` if config.json has none, as happens with the default labels."""
    return {} if read_labels(folder) else {"labels": list(model.id2label.values())}


def _picture(colour: str) -> str:
    image = Image.new("RGB", (16, 16), "white")
    image.paste(colour, (4, 4, 12, 12))
    return base64.b64encode(_png(image)).decode()


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
