"""Finds translators by name, and imports each on first use.

A translator preprocesses and postprocesses one item at a time. The built-in ones are in `text`,
`vision` and `tabular`.
"""

from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from batchline.core.config.options import Options, parse_options
from batchline.core.config.version_config import Choice
from batchline.core.data.signature import Signature
from batchline.core.errors import InvalidConfig
from batchline.core.interfaces.translator import Translator
from batchline.core.interfaces.user_code import shipped_class
from batchline.translators import options

ENTRY_POINTS = "batchline.translators"
# The translator in a version's own translator.py.
SHIPPED = "python"

_BUILT_IN: dict[str, tuple[str, type[Options]]] = {
    "image": ("vision.classification:ImageTranslator", options.ImageOptions),
    "image-classification": (
        "vision.classification:ImageClassification",
        options.ImageClassificationOptions,
    ),
    "object-detection": ("vision.detection:ObjectDetection", options.ObjectDetectionOptions),
    "text-classification": (
        "text.classification:TextClassification",
        options.TextClassificationOptions,
    ),
    "text-embedding": ("text.embedding:TextEmbedding", options.TextEmbeddingOptions),
    "reranking": ("text.classification:Reranking", options.RerankingOptions),
    "token-classification": (
        "text.token_classification:TokenClassification",
        options.TokenClassificationOptions,
    ),
    "table": ("tabular.table:TableTranslator", options.TableOptions),
}


def option_types() -> dict[str, type[Options]]:
    """Return the options class of each translator that is built in or installed.

    `python` is not among them: its options are declared by code that only a worker may run.
    """
    types = {"raw": Options} | {name: kind for name, (_, kind) in _BUILT_IN.items()}
    for name, entry in _installed().items():
        # One that does not import says why when it is chosen.
        with suppress(InvalidConfig):
            types[name] = _load(entry).Options
    return types


def check_translator(choice: Choice) -> None:
    """Refuse an unknown name or bad options, without running a version's code."""
    if choice.name == SHIPPED:
        return
    if choice.name == "raw":
        kind = Options
    elif choice.name in _BUILT_IN:
        kind = _BUILT_IN[choice.name][1]
    else:
        kind = _find(choice.name).Options
    parse_options(choice.options, kind, "translator.options")


def translator_is_code(choice: Choice) -> bool:
    """Return whether this translator is shipped with the version, and so needs trust."""
    return choice.name == SHIPPED


def suggest_batchifier(choice: Choice, model: Signature) -> Choice | None:
    """Return `pad` for a text translator whose model takes any length and a mask, or else None."""
    is_text = choice.name in _BUILT_IN and issubclass(
        _BUILT_IN[choice.name][1], options.TextOptions
    )
    masked = any(spec.name == "attention_mask" and spec.shape == (-1,) for spec in model.inputs)
    return Choice("pad") if is_text and masked else None


def make_translator(choice: Choice, path: Path) -> Translator | None:
    """Create, but do not load, the translator of the version in `path`. Return None for `raw`."""
    check_translator(choice)
    if choice.name == "raw":
        return None
    shipped = choice.name == SHIPPED
    kind = shipped_class(path, "translator.py", Translator) if shipped else _find(choice.name)
    return kind(parse_options(choice.options, kind.Options, "translator.options"))


def _installed() -> dict[str, EntryPoint]:
    taken = {"raw", SHIPPED, *_BUILT_IN}
    return {e.name: e for e in entry_points(group=ENTRY_POINTS) if e.name not in taken}


def _find(name: str) -> type[Translator]:
    if name in _BUILT_IN:
        return _load(EntryPoint(name, f"{__name__}.{_BUILT_IN[name][0]}", ENTRY_POINTS))
    installed = _installed()
    if name not in installed:
        known = ", ".join(["raw", *_BUILT_IN, SHIPPED, *installed])
        raise InvalidConfig(f"unknown translator {name!r}; expected {known}", "translator")
    return _load(installed[name])


def _load(entry: EntryPoint) -> type[Translator]:
    try:
        kind = entry.load()
    except Exception as error:
        raise InvalidConfig(f"{entry.value} does not import: {error}", "translator") from error
    if not (isinstance(kind, type) and issubclass(kind, Translator)):
        raise InvalidConfig(f"{entry.value} is not a batchline.Translator", "translator")
    return kind
