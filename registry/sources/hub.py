"""Downloads one model from a Hugging Face repository, given as `hf:org/repo[@revision]`.

In a repository of GGUF files, `hf:org/repo:Q4_K_M` chooses the quantization.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors

from batchline.codecs.files.source_files import Files, SourceLimits, is_litter
from batchline.core.config.gguf_files import gguf_models, gguf_parts, quantization_of
from batchline.core.config.hub_files import INDEX, ShardIndex, refuse_adapter, weight_files
from batchline.core.config.runtime_kinds import RUNTIME_KINDS, choose_model
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import Forbidden, InvalidConfig, TooLarge
from batchline.core.urls import check_url
from batchline.translators import translator_is_code
from batchline.translators.files import read_json
from registry.sources import hub_guard

# Otherwise the client would also call an address that nobody allowed, to describe its surroundings.
constants.HF_HUB_DISABLE_TELEMETRY = True

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_SOURCE = re.compile(rf"hf:((?:{_NAME}/)?{_NAME})(?::({_NAME}))?(?:@({_NAME}(?:/{_NAME}){{0,4}}))?")
# Configs, tokenizers and labels, which translators read.
_SMALL = (".json", ".txt", ".model", ".jinja")

# Downloads one file of the repository, by its name.
Fetch = Callable[[str], Path]


def download(
    source: str,
    config: VersionConfig,
    allowed_urls: Sequence[str] | None,
    limits: SourceLimits,
    folder: Path,
) -> tuple[Files, str]:
    """Download the model's files, and return them with the source pinned to its commit.

    A server, which has `allowed_urls`, downloads into `folder`. The command line uses the user's
    own Hugging Face cache.
    """
    match = _SOURCE.fullmatch(source)
    if not match:
        raise InvalidConfig(
            "expected hf:org/repo[:quantization][@revision]; send any other model as files",
            "source",
        )
    repo, quantization, revision = match.groups()
    api = HfApi()
    if allowed_urls is not None:
        check_url(f"{api.endpoint}/{repo}", allowed_urls)
    try:
        with hub_guard.only(allowed_urls):
            info = api.model_info(repo, revision=revision, files_metadata=True, timeout=60)
        sizes = {f.rfilename: f.size or 0 for f in info.siblings or () if _is_plain(f.rfilename)}
        target = None if allowed_urls is None else folder

        def fetch(name: str) -> Path:
            limits.check(1, sizes[name])
            with hub_guard.only(allowed_urls):
                path = api.hf_hub_download(repo, name, revision=info.sha, local_dir=target)
            return Path(path).resolve()

        needed = needed_files(sorted(sizes), config, fetch, quantization)
        sizes = {name: sizes[name] for name in needed}
        files: Files = {}
        for name in sizes:
            limits.check(len(sizes), sum(sizes.values()))
            files[name] = fetch(name)
            # Mirrors may list no sizes.
            sizes[name] = files[name].stat().st_size
    except InvalidConfig as error:
        raise InvalidConfig(str(error), source) from None
    except errors.RevisionNotFoundError:
        raise InvalidConfig(f"the repository has no revision {revision!r}", source) from None
    except errors.GatedRepoError:
        raise InvalidConfig(
            f"the repository is gated; ask for access at {api.endpoint}/{repo}, and set HF_TOKEN "
            "to a token of the account that has it",
            source,
        ) from None
    except errors.RepositoryNotFoundError:
        problem = "no such repository; for a private one, set HF_TOKEN"
        raise InvalidConfig(problem, source) from None
    except (Forbidden, TooLarge):
        raise
    except Exception as error:
        # The hub's client raises its HTTP library's errors, and has changed that library.
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise InvalidConfig(f"the download from {api.endpoint} failed: {cause}", source) from error
    limits.check(len(sizes), sum(sizes.values()))
    chosen = f":{quantization}" if quantization else ""
    return files, f"hf:{repo}{chosen}@{info.sha}"


def needed_files(
    names: Sequence[str], config: VersionConfig, fetch: Fetch, quantization: str | None = None
) -> list[str]:
    """Choose the files of one model, since a repository often has it in many formats.

    The small files beside it, such as configs and tokenizers, are included.
    """
    if quantization:
        return gguf_parts(_choose_gguf(names, quantization), names)
    if config.runtime == "python" or {"MLmodel", "config.pbtxt"} & set(names):
        return list(names)
    code = [name for name in names if name.endswith(".py")]
    runtime, model = choose_model(config, _candidates([n for n in names if n not in code], config))
    if runtime == "gguf":
        return gguf_parts(model, names)
    home = PurePosixPath(model).parent
    small = [
        name
        for name in names
        if name.endswith(_SMALL)
        and not name.endswith(".index.json")
        and (str(PurePosixPath(name).parent) in (".", str(home)) or _is_module(name))
    ]
    if runtime == "transformers":
        weights = _safetensors(names, home, fetch)
        weights += [name for name in names if _is_module(name, ".safetensors")]
    elif runtime == "tensorflow":
        parts = (home / "variables", home / "assets")
        weights = [name for name in names if any(map(PurePosixPath(name).is_relative_to, parts))]
    else:
        # External data is named after its model: model.onnx_data, model.onnx.data.
        weights = [name for name in names if name.startswith(model)]
    shipped = code if config.translator and translator_is_code(config.translator) else []
    return sorted({model, *small, *weights, *shipped})


def _candidates(names: list[str], config: VersionConfig) -> list[str]:
    """Return the names among which to look for the model: the usual ones, if they are there."""
    if "file" in config.runtime_options:
        return names
    if config.runtime in (None, "transformers"):
        top = [name for name in names if "/" not in name and name.endswith((".json", "tensors"))]
        if RUNTIME_KINDS["transformers"].find_models(top):
            return top
    # The other ONNX files of such a repository are the same model, quantised or optimised.
    for usual in ("model.onnx", "onnx/model.onnx") if config.runtime in (None, "onnx") else ():
        if usual in names:
            return [usual]
    others = (kind.find_models(names) for name, kind in RUNTIME_KINDS.items() if name != "gguf")
    if config.runtime == "gguf" or (not config.runtime and gguf_models(names) and not any(others)):
        return [_choose_gguf(names, None)]
    if config.runtime in (None, "transformers"):
        refuse_adapter(names)
    if config.runtime is None and any(fnmatchcase(name, "pytorch_model*.bin") for name in names):
        raise InvalidConfig("its weights are only pickled; use a revision that has safetensors")
    return names


def _choose_gguf(names: Sequence[str], wanted: str | None) -> str:
    """Return the GGUF model with this quantization or file name, or else the only one."""
    models = gguf_models(names)
    if not models:
        raise InvalidConfig("the repository has no GGUF model")
    labels = [quantization_of(model) for model in models]
    choices = {
        model: label if labels.count(label) == 1 else PurePosixPath(model).name
        for model, label in zip(models, labels, strict=True)
    }
    found = [
        model
        for model, choice in choices.items()
        if not wanted or wanted.lower() in (choice.lower(), PurePosixPath(model).name.lower())
    ]
    if len(found) == 1:
        return found[0]
    problem = f"has no single GGUF model {wanted!r}" if wanted else "has several GGUF models"
    example = "Q4_K_M" if "Q4_K_M" in choices.values() else choices[models[0]]
    raise InvalidConfig(
        f"the repository {problem}; choose one as in hf:org/repo:{example}, "
        f"from {', '.join(choices.values()):.2000}"
    )


def _safetensors(names: Sequence[str], home: PurePosixPath, fetch: Fetch) -> list[str]:
    beside = {path.name for path in map(PurePosixPath, names) if path.parent == home}
    refuse_adapter(beside)
    index = str(home / INDEX)
    found = weight_files(beside, lambda: read_json(fetch(index), ShardIndex).weight_map.values())
    sharded = INDEX in beside and "model.safetensors" not in beside
    return [str(home / name) for name in found] + ([index] if sharded else [])


def _is_module(name: str, suffix: str = "") -> bool:
    """Return whether a file is in a numbered sentence-transformers folder, such as 1_Pooling."""
    return bool(re.fullmatch(r"\d+_\w+/[^/]+", name)) and name.endswith(suffix)


def _is_plain(name: str) -> bool:
    return name.isprintable() and "\\" not in name and all(name.split("/")) and not is_litter(name)
