"""Runs a Hugging Face model as its own library does, for inspection to compare answers with.

There is a reference only where the config leaves the answer to the model's files.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from batchline.core.config.hub_files import INDEX
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig
from batchline.translators.text import sentence_modules
from batchline.translators.text.sentence_files import ENCODER_FILES, MODEL_FILE, read_sentence_model
from batchline.translators.text.tokenizer import read_max_tokens
from workers.runtimes.base import Reference
from workers.runtimes.transformers.files import LOCAL, find_weights, read_config

# Gives the module its own attention back, for as long as the library uses it.
Plain = Callable[[], AbstractContextManager[object]]


def classifier_reference(module: Any, folder: Path, plain: Plain) -> Reference | None:
    """Return a reference that gives the scores of transformers' classification pipeline.

    Labels are left out, since rounding can swap two that nearly tie.
    """
    takes_text = module.main_input_name == "input_ids"
    if read_sentence_model(folder).model_type == "CrossEncoder":
        return None
    if takes_text:
        task, parts = "text-classification", {"tokenizer": _tokenizer(module, folder)}
    else:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **LOCAL)
        task, parts = "image-classification", {"image_processor": processor}
        if module.config.problem_type == "regression":
            return None
    pipeline: Any = transformers.pipeline
    classify = pipeline(task, model=module, device=module.device, **parts)

    def answer(inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        given: Any = {name: array.item() for name, array in inputs.items()}
        if takes_text:
            # The pipeline may know another limit, so a text that may have been cut is not compared.
            if len(classify.tokenizer(**given)["input_ids"]) > read_max_tokens(folder):
                return {}
        elif (given := Image.open(io.BytesIO(given["image"]))).mode not in ("RGB", "L"):
            return {}
        with plain():
            found = classify(given, top_k=parameters["top_k"])
        return {"scores": [entry["score"] for entry in found]}

    return Reference(f"transformers' {task} pipeline", answer)


def spans_reference(module: Any, folder: Path, plain: Plain) -> Reference | None:
    """Return a reference that gives the scores and ends of the spans that the pipeline finds.

    Starts are left out, since the pipeline may start a span with a space.
    """
    # The pipeline knows only the tags B and I, and half precision can move a span's edge.
    tags = {str(label)[:2] for label in module.config.id2label.values()}
    if tags & {"E-", "L-", "S-", "U-"} or module.dtype != torch.float32:
        return None
    pipeline: Any = transformers.pipeline
    tokenizer = _tokenizer(module, folder)
    find = pipeline("token-classification", module, tokenizer=tokenizer, device=module.device)

    def answer(inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        text = inputs["text"].item()
        if len(tokenizer(text)["input_ids"]) > read_max_tokens(folder):
            return {}
        with plain():
            spans = find(text, aggregation_strategy="simple")
        return {"scores": [float(s["score"]) for s in spans], "ends": [s["end"] for s in spans]}

    return Reference("transformers' token-classification pipeline", answer)


def embedding_reference(module: Any, folder: Path, plain: Plain) -> Reference | None:
    """Return `SentenceTransformer.encode` as a reference, if that library saved the model.

    It loads its own copy of the model, so it has no use for `plain`.
    """
    if not find_spec("sentence_transformers") or not sentence_modules.list_modules(folder):
        return None
    model = _sentence_model("SentenceTransformer", module, folder)
    normalizes = sentence_modules.read_sentence_modules(folder).normalize

    def answer(inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        if (normalizes and not parameters["normalize"]) or _cuts_otherwise(model, parameters):
            return {}
        vector = model.encode(
            inputs["text"].item(),
            prompt=parameters["prefix"],
            normalize_embeddings=parameters["normalize"] and not normalizes,
            show_progress_bar=False,
        )
        return {"embedding": vector.tolist()}

    return Reference("SentenceTransformer.encode", answer)


def reranking_reference(module: Any, folder: Path, plain: Plain) -> Reference | None:
    """Return `CrossEncoder.predict` as a reference. It too loads its own copy of the model."""
    if not find_spec("sentence_transformers"):
        return None
    model = _sentence_model("CrossEncoder", module, folder)

    def answer(inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        if _cuts_otherwise(model, parameters):
            return {}
        pair = (inputs["query"].item(), inputs["text"].item())
        return {"score": float(model.predict([pair], show_progress_bar=False)[0])}

    return Reference("CrossEncoder.predict", answer)


def generation_reference(module: Any, folder: Path, plain: Plain, context: int) -> Reference:
    """Return a reference that gives what `generate` does without sampling, in `context` tokens."""
    tokenizer = _tokenizer(module, folder)

    def answer(inputs: Tensors, parameters: Parameters) -> Mapping[str, Any]:
        if parameters["temperature"] or parameters.get("stop") or parameters["ignore_eos"]:
            return {}
        if "prompt" in inputs:
            encoded = tokenizer(inputs["prompt"].item())
        else:
            messages = [{"role": r, "content": c} for r, c in inputs["messages"].tolist()]
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompt = encoded["input_ids"]
        start = 1 if module.config.is_encoder_decoder else len(prompt)
        ids = torch.tensor([prompt], device=module.device)
        with plain(), torch.inference_mode():
            made = module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(parameters["max_new_tokens"], context - start),
                repetition_penalty=parameters["repetition_penalty"],
                use_cache=True,
            )[0].tolist()
        before, whole = (
            tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for part in (made[:start], made)
        )
        return {"text": whole[len(before) :], "generated_tokens": len(made) - start}

    return Reference("transformers' generate", answer)


def _tokenizer(module: Any, folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, config=module.config, **LOCAL)


def _cuts_otherwise(model: Any, parameters: Parameters) -> bool:
    side = {"end": "right", "start": "left"}.get(parameters["truncation"])
    return side not in (None, model.tokenizer.truncation_side)


def _sentence_model(kind: str, module: Any, folder: Path) -> Any:
    import sentence_transformers

    with _only_data(module, folder) as copy:
        return getattr(sentence_transformers, kind)(
            str(copy),
            device=str(module.device),
            model_kwargs={"dtype": module.dtype, "use_safetensors": True},
            **LOCAL,
        )


@contextmanager
def _only_data(module: Any, folder: Path) -> Iterator[Path]:
    """Yield a folder with only the files that were checked, so that the library can run no code."""
    files = [folder / name for name in (sentence_modules.FILE, MODEL_FILE, *ENCODER_FILES, INDEX)]
    for step in sentence_modules.list_modules(folder):
        if step.kind == "Transformer" and step.path not in ("", "."):
            problem = f"the model must lie beside it, not in {step.path!r:.200}"
            raise InvalidConfig(problem, sentence_modules.FILE)
        if step.kind in ("Pooling", "Dense", "Normalize", "Dropout") and step.path:
            files += [folder / step.path / name for name in ("config.json", "model.safetensors")]
    links = {file.relative_to(folder): file for file in files if file.is_file()}
    weights = find_weights(folder)
    # A lone file may have any name here, and only this one there.
    links |= {Path(file.name if weights[1:] else "model.safetensors"): file for file in weights}
    links.pop(Path("config.json"), None)
    with TemporaryDirectory() as name:
        copy = Path(name)
        for link, file in links.items():
            (copy / link).parent.mkdir(parents=True, exist_ok=True)
            (copy / link).symlink_to(file.absolute())
        if weights[1:] and Path(INDEX) not in links:
            shards = {file.name: file.name for file in weights}
            (copy / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
        read_config(folder / "config.json").save_pretrained(copy)
        _tokenizer(module, folder).save_pretrained(copy)
        yield copy
