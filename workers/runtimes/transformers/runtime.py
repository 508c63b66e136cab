"""Runs Hugging Face models saved as safetensors. No code of a repository is ever run."""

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
from workers.runtimes.base import BuiltIn, Description, Reference
from workers.runtimes.pytorch.cuda_graphs import graphed
from workers.runtimes.pytorch.device import Placement
from workers.runtimes.transformers.decoding import SavedDecoding
from workers.runtimes.transformers.files import read_config, read_weights
from workers.runtimes.transformers.generate import make_generating
from workers.runtimes.transformers.packing import ENCODERS, EncoderPacking
from workers.runtimes.transformers.reference import generation_reference
from workers.runtimes.transformers.suggest import describe_image_model, describe_text_model
from workers.runtimes.transformers.tasks import TASKS, check_recognised, recognise_task

# Translator options with which the answer is still the library's.
_LEAVE_THE_ANSWER = {"normalize", "pairs", "prefix", "top_k", "truncation"}


class TransformersRuntime(BuiltIn):
    """Runs a Hugging Face model for one of the tasks in `tasks.TASKS`."""

    options: TransformersOptions

    def load(self, path: Path, device: str) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._file = path / self.model
        self._folder = self._file.parent
        self._placement = Placement(device, self.options)
        config = read_config(self._file)
        self.task = task = (
            TASKS[self.options.task]
            if self.options.task
            else recognise_task(config, self._folder, self.config.translator)
        )
        module = self.read_module(self._placement.dtype or torch.float32)
        self._module = self._placement.place(module)
        # Only a built-in translator is sure never to read the outputs for padding.
        translated = self.config.translator is None or self.config.translator.name == task.name
        packable = config.model_type in ENCODERS and not getattr(config, "is_decoder", False)
        self.skips_padding = device == "cpu" and translated and packable
        self._packing = EncoderPacking(module) if self.skips_padding else None
        if task.main_input == "input_features":
            # Only these models need PyAV. A version that lacks it gets an environment.
            from workers.runtimes.transformers.speech.generator import Transcribing

            self.generate_with(Transcribing(self._module, self._folder, self.options))
        elif task.generates:
            self._saved = SavedDecoding(self._module, self._folder)
            self.generate_with(
                make_generating(self._module, self._folder, self._saved, self.options)
            )
        # A text may be lengthened to a graph's shape, since the mask hides what is added.
        pad = max(getattr(config, "pad_token_id", None) or 0, 0)
        padding = {"input_ids": pad} if task.main_input == "input_ids" else None
        self._call = graphed(self._forward, self, self._placement, padding)

    def read_module(self, dtype: Any) -> Any:
        """Read the model from its files, as transformers makes it, onto the CPU."""
        config, task = read_config(self._file), self.task
        module, loading = task.model_class(config).from_pretrained(
            None,
            config=config,
            state_dict=read_weights(self._folder),
            dtype=dtype,
            output_loading_info=True,
        )
        # transformers fills in what is missing with random numbers.
        unused = task.unused_weights
        if missing := sorted(key for key in loading["missing_keys"] if not key.startswith(unused)):
            raise InvalidConfig(
                f"the model was not saved for {task.name}: it lacks {len(missing)} weights, "
                f"such as {missing[0]}"
            )
        module.config.use_cache = False
        return module

    def stage(self, inputs: Tensors) -> Tensors:
        return {name: self._placement.pin(array) for name, array in inputs.items()}

    def predict(self, inputs: Tensors) -> Tensors:
        with torch.inference_mode():
            tensors = {name: self._placement.tensor(array) for name, array in inputs.items()}
            if self._packing:
                self._packing.mask = tensors["attention_mask"].bool()
            outputs = self._call(tensors)
            return {name: self._placement.array(tensor) for name, tensor in outputs.items()}

    def _forward(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return self.task.outputs(self._module(**tensors, return_dict=True))

    def describe(self) -> Description:
        if not (self.options.task or self.config.translator):
            check_recognised(self.task, self._folder)
        takes_text = self.task.main_input == "input_ids"
        describe = describe_text_model if takes_text else describe_image_model
        return describe(self.task, self._folder, self._module.config, self)

    def reference(self, version: Version, path: Path) -> Reference | None:
        task = self.task
        if task.name == "text-generation":
            return self._generation_reference()
        chosen = self.config.translator or Choice(task.name)
        changes_the_answer = chosen.name != task.name or chosen.options.keys() - _LEAVE_THE_ANSWER
        if changes_the_answer or not task.reference:
            return None
        plain = self._packing.suspended if self._packing else nullcontext
        return task.reference(self._module, self._folder, plain)

    def _generation_reference(self) -> Reference | None:
        self._saved.check_sampling()
        # In half precision a near tie can go either way, and `generate` keeps a stop string.
        if self._module.dtype != torch.float32 or self._saved.stop_strings:
            return None
        runner: Any = getattr(self.generating, "generator", self.generating)
        plain = getattr(runner, "suspended", nullcontext)
        return generation_reference(self._module, self._folder, plain, runner.context)


RUNTIME = TransformersRuntime
