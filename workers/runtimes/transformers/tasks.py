"""Describes each task that the transformers runtime serves, and tells which one a model is for.

To add a task, add a row to `TASKS` and its name to `Task` in `runtime_options.py`. Unless it
generates text, it also needs a built-in translator of the same name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import transformers

from batchline.core.config.version_config import Choice
from batchline.core.errors import InvalidConfig
from batchline.translators.model import read_model_config
from batchline.translators.text.classification import saved_activation
from batchline.translators.text.sentence_files import read_sentence_model
from workers.runtimes.base import Reference
from workers.runtimes.transformers import reference as references

_SECOND_TEXT = "Where did Ada live?"


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """A task's model class, inputs and outputs, and how it is recognised and checked."""

    # The value of `runtime_options.task`, and the name of the task's built-in translator.
    name: str
    # "input_ids" for a task on text, "pixel_values" on images, and "input_features" on speech.
    main_input: Literal["input_ids", "pixel_values", "input_features"]
    # The name of the table in transformers that gives the model's class for its config.
    auto_mapping: str
    # The table for an encoder-decoder model, where that is another one.
    encoder_decoder_mapping: str | None = None
    # A model is for this task if the architecture in its config.json has one of these endings.
    architectures: tuple[str, ...] = ()
    # The only kinds of model that it can run, if not all those in the table.
    model_types: tuple[str, ...] = ()
    # Picks the runtime's outputs, by name, from what the model returns.
    outputs: Callable[[Any], dict[str, Any]] = lambda returned: {"logits": returned["logits"]}
    # Prefixes of the weights that the task never uses, which the files may therefore lack.
    unused_weights: tuple[str, ...] = ()
    # Whether it generates text. It then has no translator, and `generate.py` or `speech` runs it.
    generates: bool = False
    # Whether its translator needs the names of the model's labels.
    has_labels: bool = False
    # Whether a text that is too long is cut by default, as the task's own library cuts it.
    truncates: bool = False
    # Returns further options for the translator, given the model's folder and config.
    translator_options: Callable[[Path, Any], dict[str, Any]] = lambda folder, config: {}
    # Returns what an example needs beside its `text`, given the translator's options.
    example_inputs: Callable[[Mapping[str, Any]], dict[str, str]] = lambda options: {}
    # Builds the library's own way to run the model, which registration compares answers with.
    reference: Callable[[Any, Path, references.Plain], Reference | None] | None = None

    def model_class(self, config: Any) -> Any:
        """Return the class that does this task for a model. Raise InvalidConfig if none does."""
        mapping = (config.is_encoder_decoder and self.encoder_decoder_mapping) or self.auto_mapping
        found = getattr(transformers, mapping).get(type(config), ())
        kinds = found if isinstance(found, tuple) else (found,)
        saved_as = config.architectures or ()
        is_known = not self.model_types or config.model_type in self.model_types
        for kind in sorted(kinds, key=lambda kind: kind.__name__ not in saved_as):
            if is_known and kind.main_input_name == self.main_input:
                return kind
        problem = f"a {config.model_type} model cannot do {self.name}"
        raise InvalidConfig(problem, "runtime_options.task")


def _classifier_options(folder: Path, config: Any) -> dict[str, Any]:
    """Return `pairs` for an entailment model or a cross-encoder, and the latter's activation."""
    options: dict[str, Any] = {}
    cross_encoder = read_sentence_model(folder).model_type == "CrossEncoder"
    entails = any(str(label).lower().startswith("entail") for label in config.id2label.values())
    if entails or cross_encoder:
        options["pairs"] = True
    if cross_encoder and saved_activation(folder) == "Sigmoid":
        options["activation"] = "sigmoid"
    return options


def _embedding_options(folder: Path, config: Any) -> dict[str, Any]:
    dimensions = read_sentence_model(folder).truncate_dim
    return {"dimensions": dimensions} if dimensions else {}


_ROWS = (
    TaskSpec(
        name="text-classification",
        main_input="input_ids",
        auto_mapping="MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
        architectures=("ForSequenceClassification",),
        has_labels=True,
        translator_options=_classifier_options,
        example_inputs=lambda options: {"text_pair": _SECOND_TEXT} if options.get("pairs") else {},
        reference=references.classifier_reference,
    ),
    TaskSpec(
        name="reranking",
        main_input="input_ids",
        auto_mapping="MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
        truncates=True,
        example_inputs=lambda options: {"query": _SECOND_TEXT},
        reference=references.reranking_reference,
    ),
    TaskSpec(
        name="token-classification",
        main_input="input_ids",
        auto_mapping="MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
        architectures=("ForTokenClassification",),
        has_labels=True,
        reference=references.spans_reference,
    ),
    TaskSpec(
        name="text-embedding",
        main_input="input_ids",
        auto_mapping="MODEL_MAPPING",
        encoder_decoder_mapping="MODEL_FOR_TEXT_ENCODING_MAPPING",
        outputs=lambda returned: {"last_hidden_state": returned["last_hidden_state"]},
        unused_weights=("pooler.",),
        truncates=True,
        translator_options=_embedding_options,
        reference=references.embedding_reference,
    ),
    TaskSpec(
        name="image-classification",
        main_input="pixel_values",
        auto_mapping="MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
        architectures=("ForImageClassification",),
        has_labels=True,
        reference=references.classifier_reference,
    ),
    TaskSpec(
        name="object-detection",
        main_input="pixel_values",
        auto_mapping="MODEL_FOR_OBJECT_DETECTION_MAPPING",
        architectures=("ForObjectDetection",),
        outputs=lambda returned: {name: returned[name] for name in ("logits", "pred_boxes")},
        has_labels=True,
    ),
    TaskSpec(
        name="image",
        main_input="pixel_values",
        auto_mapping="MODEL_MAPPING",
        outputs=lambda returned: {"embedding": returned["pooler_output"].flatten(1)},
    ),
    TaskSpec(
        name="automatic-speech-recognition",
        main_input="input_features",
        auto_mapping="MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
        architectures=("WhisperForConditionalGeneration",),
        model_types=("whisper",),
        generates=True,
    ),
    TaskSpec(
        name="text-generation",
        main_input="input_ids",
        auto_mapping="MODEL_FOR_CAUSAL_LM_MAPPING",
        encoder_decoder_mapping="MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
        architectures=("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel"),
        generates=True,
    ),
)
TASKS = {task.name: task for task in _ROWS}


def recognise_task(config: Any, folder: Path, translator: Choice | None) -> TaskSpec:
    """Return the task that a model was saved for. Raise InvalidConfig if nothing tells it.

    The architecture's name decides, with two exceptions. A text classifier with one label may be
    a reranker. A model with no head, or one that sentence-transformers saved, gives embeddings.
    """
    name = (config.architectures or ["a model with no architecture"])[0]
    task = next((task for task in _ROWS if name.endswith(task.architectures)), None)
    is_sentence_model = (folder / "modules.json").exists()
    if task is TASKS["text-classification"] and config.num_labels == 1:
        return TASKS[_one_label_task(config, folder, translator)]
    if task and not (task.generates and is_sentence_model):
        return task
    if is_sentence_model or (name.endswith("Model") and "Head" not in name):
        takes_images = (folder / "preprocessor_config.json").exists()
        return TASKS["image" if takes_images else "text-embedding"]
    raise InvalidConfig(
        f"cannot tell a supported task from {name}; choose from {', '.join(TASKS)}",
        "runtime_options.task",
    )


def check_recognised(task: TaskSpec, folder: Path) -> None:
    """Raise InvalidConfig if the only sign of a reranker is its one unnamed label.

    This is for a new version that declares no task. A stored version keeps the guess.
    """
    if task is TASKS["reranking"] and not _marked_as_reranker(folder):
        raise InvalidConfig(
            "no file says whether the model's one score is for a query and a text, or for one "
            "text; add `runtime_options: {task: reranking}`, or `{task: text-classification}`",
            "runtime_options.task",
        )


def _one_label_task(config: Any, folder: Path, translator: Choice | None) -> str:
    if translator and translator.name in ("text-classification", "reranking"):
        return translator.name
    unnamed = config.id2label == {0: "LABEL_0"} and config.problem_type is None
    return "reranking" if _marked_as_reranker(folder) or unnamed else "text-classification"


def _marked_as_reranker(folder: Path) -> bool:
    return bool(read_model_config(folder).reranker_activation) or (folder / "modules.json").exists()
