"""Hugging Face models saved as safetensors. No code of a repository is ever run."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from batchline.core.config.runtime_options import TransformersOptions
from batchline.core.config.version_config import Choice
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.versions import Version
from batchline.translators.model import read_model_config
from workers.runtimes.base import BuiltIn, Description, Reference
from workers.runtimes.pytorch.device import Placement
from workers.runtimes.transformers import reference as references
from workers.runtimes.transformers.decoding import SavedDecoding
from workers.runtimes.transformers.files import read_config, read_weights
from workers.runtimes.transformers.generate import make_generating
from workers.runtimes.transformers.packing import ENCODERS, EncoderPacking
from workers.runtimes.transformers.suggest import describe_image_model, describe_text_model

# For each task: transformers' table of its classes, and the outputs that are read.
_TASKS = {
    "text-classification": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", ["logits"]),
    "reranking": ("MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", ["logits"]),
    "token-classification": ("MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING", ["logits"]),
    "text-embedding": ("MODEL_MAPPING", ["last_hidden_state"]),
    "image-classification": ("MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", ["logits"]),
    "object-detection": ("MODEL_FOR_OBJECT_DETECTION_MAPPING", ["logits", "pred_boxes"]),
    "image": ("MODEL_MAPPING", ["pooler_output"]),
    "text-generation": ("MODEL_FOR_CAUSAL_LM_MAPPING", []),
}
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
}

# Translator options with which the answer is still the library's.
_LEAVE_THE_ANSWER = {"normalize", "pairs", "prefix", "top_k", "truncation"}


class TransformersRuntime(BuiltIn):
    options: TransformersOptions

    def load(self, path: Path, device: str) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._folder = (path / self.model).parent
        self._placement = Placement(device, self.options)
        config = read_config(path / self.model)
        self._task = self.options.task or _task_of(config, self._folder, self.config.translator)
        module, loading = _class_for(self._task, config).from_pretrained(
            None,
            config=config,
            state_dict=read_weights(self._folder),
            dtype=self._placement.dtype or torch.float32,
            output_loading_info=True,
        )
        # transformers fills in what is missing with random numbers. Embeddings skip the pooler.
        unused = ("pooler.",) if self._task == "text-embedding" else ()
        if missing := sorted(key for key in loading["missing_keys"] if not key.startswith(unused)):
            raise InvalidConfig(
                f"the model was not saved for {self._task}: it lacks {len(missing)} weights, "
                f"such as {missing[0]}"
            )
        module.config.use_cache = False
        self._module = self._placement.place(module)
        # Only a built-in translator is sure never to read the outputs for padding.
        translated = self.config.translator is None or self.config.translator.name == self._task
        packable = config.model_type in ENCODERS and not getattr(config, "is_decoder", False)
        self.skips_padding = device == "cpu" and translated and packable
        self._packing = EncoderPacking(module) if self.skips_padding else None
        if self._task == "text-generation":
            self._saved = SavedDecoding(self._module, self._folder)
            self.generate_with(
                make_generating(self._module, self._folder, self._saved, self.options)
            )

    def stage(self, inputs: Tensors) -> Tensors:
        return {name: self._placement.pin(array) for name, array in inputs.items()}

    def predict(self, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            tensors = {name: self._placement.tensor(array) for name, array in inputs.items()}
            if self._packing:
                self._packing.mask = tensors["attention_mask"].bool()
            returned = self._module(**tensors, return_dict=True)
            if self._task == "image":
                return {"embedding": self._placement.array(returned["pooler_output"].flatten(1))}
            return {name: self._placement.array(returned[name]) for name in _TASKS[self._task][1]}

    def describe(self) -> Description:
        declared = self.options.task or self.config.translator
        if self._task == "reranking" and not (declared or _marked_as_reranker(self._folder)):
            raise InvalidConfig(
                "no file says whether the model's one score is for a query and a text, or for one "
                "text; add `runtime_options: {task: reranking}`, or `{task: text-classification}`",
                "runtime_options.task",
            )
        takes_text = self._module.main_input_name == "input_ids"
        describe = describe_text_model if takes_text else describe_image_model
        return describe(self._task, self._folder, self._module.config, self)

    def reference(self, version: Version, path: Path) -> Reference | None:
        module, folder = self._module, self._folder
        if self.generating:
            return self._generation_reference()
        chosen = self.config.translator or Choice(self._task)
        if chosen.name != self._task or chosen.options.keys() - _LEAVE_THE_ANSWER:
            return None
        if self._task == "text-embedding":
            return references.embedding_reference(module, folder)
        if self._task == "reranking":
            return references.reranking_reference(module, folder)
        plain = self._packing.suspended if self._packing else nullcontext
        if self._task == "token-classification":
            return references.spans_reference(module, folder, plain)
        if self._task in ("text-classification", "image-classification"):
            return references.classifier_reference(module, folder, plain)
        return None

    def _generation_reference(self) -> Reference | None:
        self._saved.check_sampling()
        # In half precision a near tie can go either way, and `generate` keeps a stop string.
        if self._module.dtype != torch.float32 or self._saved.stop_strings:
            return None
        runner: Any = getattr(self.generating, "generator", self.generating)
        plain = getattr(runner, "suspended", nullcontext)
        return references.generation_reference(self._module, self._folder, plain, runner.context)


def _task_of(config: Any, folder: Path, translator: Choice | None) -> str:
    name = (config.architectures or ["a model with no architecture"])[0]
    head = next((task for suffix, task in _HEADS.items() if name.endswith(suffix)), None)
    if head == "text-classification" and config.num_labels == 1:
        if translator and translator.name in (head, "reranking"):
            return translator.name
        # `describe` has a new version declare its task, if its one label is the only sign.
        reranks = _marked_as_reranker(folder) or _has_one_unnamed_label(config)
        return "reranking" if reranks else head
    if head:
        return head
    if name.endswith(_GENERATING) and not (folder / "modules.json").exists():
        return "text-generation"
    if (folder / "modules.json").exists() or (name.endswith("Model") and "Head" not in name):
        return "image" if (folder / "preprocessor_config.json").exists() else "text-embedding"
    raise InvalidConfig(
        f"cannot tell a supported task from {name}; choose from {', '.join(_TASKS)}",
        "runtime_options.task",
    )


def _marked_as_reranker(folder: Path) -> bool:
    return bool(read_model_config(folder).reranker_activation) or (folder / "modules.json").exists()


def _has_one_unnamed_label(config: Any) -> bool:
    return bool(config.id2label == {0: "LABEL_0"} and config.problem_type is None)


def _class_for(task: str, config: Any) -> Any:
    encoder_only = task == "text-embedding" and config.is_encoder_decoder
    table = "MODEL_FOR_TEXT_ENCODING_MAPPING" if encoder_only else _TASKS[task][0]
    if task == "text-generation" and config.is_encoder_decoder:
        table = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    found = getattr(transformers, table).get(type(config), ())
    kinds = found if isinstance(found, tuple) else (found,)
    takes = "pixel_values" if task.startswith(("image", "object")) else "input_ids"
    for kind in sorted(kinds, key=lambda kind: kind.__name__ not in (config.architectures or ())):
        if kind.main_input_name == takes:
            return kind
    raise InvalidConfig(f"a {config.model_type} model cannot do {task}", "runtime_options.task")


RUNTIME = TransformersRuntime
