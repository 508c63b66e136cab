"""Chooses the figures that show an item's outputs, by the outputs' names and shapes."""

import base64
import io
import json
from typing import Any, NamedTuple

from PIL import ExifTags, Image

from batchline.core.data.generation import generates
from batchline.core.data.signature import Signature
from batchline.core.data.transcription import transcribes

Values = dict[str, Any]

_MAX_BARS = 20
_MAX_BOXES = 300
_MAX_ROWS, _MAX_COLUMNS = 20, 12
_MAX_CHARACTERS = 2000
_SCORED = (("labels", "scores"), ("classes", "probabilities"))
# EXIF orientations that swap width and height.
_SIDEWAYS = (5, 6, 7, 8)


class Figure(NamedTuple):
    """One figure of a result. `kind` names the part of the template that draws `data`."""

    kind: str
    title: str
    data: Any


class Picture(NamedTuple):
    """An image as a data URL, with the size at which a browser shows it."""

    url: str
    width: int
    height: int


def draw(signature: Signature, inputs: Values, outputs: Values) -> list[Figure]:
    """Return figures that show all of the outputs. Inputs and outputs are plain JSON values."""
    left = dict(outputs)
    figures = _generated(left) if generates(signature) else []
    if transcribes(signature):
        figures += _transcript(left)
    if shown := next(filter(None, map(picture, inputs.values())), None):
        figures.append(Figure("picture", "", {"picture": shown, "boxes": _boxes(left, shown)}))
    if spans := _spans(inputs.get("text"), left):
        figures.append(Figure("spans", "", spans))
    for names, scores in _SCORED:
        if _same_length(left, names, scores) and _flat(left[scores], float):
            figures.append(Figure("bars", "", _bars(left.pop(names), left.pop(scores), spans)))
    single = {name: value for name, value in left.items() if not isinstance(value, list | dict)}
    if single:
        figures.append(Figure("values", "", [(name, _cell(v)) for name, v in single.items()]))
    return figures + [_tensor(name, value) for name, value in left.items() if name not in single]


def ranking(texts: list[str], scores: list[float]) -> Figure:
    """Return a figure of documents, the best first. Its bars start at 0, or at a lower score."""
    low, high = min([0.0, *scores]), max([1.0, *scores])
    ranked = sorted(zip(texts, scores, strict=True), key=lambda pair: -pair[1])
    rows = [_bar(_cut(text), score, high, low) for text, score in ranked]
    return Figure("bars", "", {"rows": rows, "wide": True})


def _generated(outputs: Values) -> list[Figure]:
    """Take the reasoning, the text and the tool calls out of `outputs`, as figures."""
    figures = [Figure("text", "", outputs.pop("text"))]
    if reasoning := outputs.pop("reasoning", ""):
        figures.insert(0, Figure("reasoning", "", reasoning))
    for _, name, arguments in outputs.pop("tool_calls", ()):
        figures.append(Figure("json", f"It calls {name}", arguments))
    return figures


def _transcript(outputs: Values) -> list[Figure]:
    """Take the text, its segments and any subtitles out of `outputs`, as figures."""
    starts, ends, texts = (outputs.pop(f"segment_{name}") for name in ("starts", "ends", "texts"))
    rows = [(f"{a:.2f} to {b:.2f} s", text) for a, b, text in zip(starts, ends, texts, strict=True)]
    figures = [Figure("text", "", outputs.pop("text"))]
    if rows:
        figures.append(Figure("values", "Segments", rows))
    long = [Figure("json", n, outputs.pop(n)) for n in ("subtitles", "details") if n in outputs]
    return figures + long


def picture(value: object) -> Picture | None:
    """Return a Picture if the value is an image in a format that cannot hold a script."""
    if not isinstance(value, dict) or not isinstance(text := value.get("b64"), str):
        return None
    try:
        data = io.BytesIO(base64.b64decode(text))
        with Image.open(data, formats=("JPEG", "PNG", "WEBP", "GIF")) as image:
            # A PNG's own `getexif` would decode the pixels.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS
            width, height = image.size[::-1] if turned else image.size
            return Picture(f"data:{image.get_format_mimetype()};base64,{text}", width, height)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _flat(value: object, *kinds: type) -> bool:
    return isinstance(value, list) and all(isinstance(entry, kinds) for entry in value)


def _same_length(outputs: Values, *names: str) -> bool:
    lists = [outputs.get(name) for name in names]
    lengths = {len(value) if isinstance(value, list) else None for value in lists}
    return len(lengths) == 1 and None not in lengths


def _boxes(outputs: Values, shown: Picture) -> list[Values]:
    """Return the detection boxes, with positions and sizes as percentages of the picture."""
    if not _same_length(outputs, "boxes", "labels"):
        return []
    if not all(_flat(box, int, float) and len(box) == 4 for box in outputs["boxes"]):
        return []
    colours = _colours(outputs["labels"])
    boxes = []
    for box, label in zip(outputs["boxes"][:_MAX_BOXES], outputs["labels"], strict=False):
        sizes = (shown.width, shown.height) * 2
        left, top, right, bottom = (_percent(at / n) for at, n in zip(box, sizes, strict=True))
        sides = {"left": left, "top": top, "width": right - left, "height": bottom - top}
        boxes.append({"label": _cell(label), "colour": colours[_cell(label)], **sides})
    return boxes


def _spans(text: object, outputs: Values) -> list[Values]:
    """Split the text into labelled and plain pieces, and remove their data from `outputs`."""
    if not isinstance(text, str) or not _same_length(outputs, "words", "labels", "starts", "ends"):
        return []
    if not _flat(outputs["starts"] + outputs["ends"], int):
        return []
    pieces: list[Values] = []
    colours, at = _colours(outputs["labels"]), 0
    labels = map(_cell, outputs["labels"])
    for label, start, end in zip(labels, outputs.pop("starts"), outputs.pop("ends"), strict=True):
        start = max(start, at)
        pieces.append({"text": text[at:start]})
        at = max(start, end)
        pieces.append({"text": text[start:at], "label": label, "colour": colours[label]})
    del outputs["words"]
    return [*pieces, {"text": text[at:]}]


def _bars(labels: list[Any], scores: list[float], spans: list[Values]) -> Values:
    """Return a bar for each top score, highest first. Scores above 1 are scaled to the highest."""
    names = [_cell(label) for label in labels]
    if spans:
        names = [f"{span['text']} ({span['label']})" for span in spans if "label" in span]
    top = max([1.0, *scores])
    ranked = sorted(zip(names, scores, strict=True), key=lambda pair: -pair[1])
    rows = [_bar(name, score, top) for name, score in ranked[:_MAX_BARS]]
    return {"rows": rows, "more": len(ranked) - len(rows)}


def _bar(name: str, score: float, top: float, bottom: float = 0) -> tuple[str, str, float]:
    return name, f"{score:.4f}", _percent((score - bottom) / (top - bottom))


def _tensor(name: str, value: Any) -> Figure:
    if shown := picture(value):
        return Figure("picture", name, {"picture": shown})
    shape, inner = [], value
    while isinstance(inner, list):
        shape.append(len(inner))
        inner = inner[0] if inner else None
    title = f"{name} {shape}" if shape else name
    if _flat(value, float) and 1 < len(value) <= _MAX_BARS and 0 <= min(value) <= max(value) <= 1:
        bars = [_bar(f"[{index}]", share, 1) for index, share in enumerate(value)]
        return Figure("bars", title, {"rows": bars})
    if len(shape) == 2 and all(shape):
        rows = [[_cell(cell) for cell in row[:_MAX_COLUMNS]] for row in value[:_MAX_ROWS]]
        cut = shape[0] > _MAX_ROWS or shape[1] > _MAX_COLUMNS
        return Figure("table", title, {"rows": rows, "cut": cut})
    return Figure("json", title, _cut(json.dumps(value, ensure_ascii=False)))


def _colours(labels: list[Any]) -> dict[str, int]:
    """Return a hue for each label, far from those of the labels before it."""
    names = dict.fromkeys(map(_cell, labels))
    return {name: (205 + index * 137) % 360 for index, name in enumerate(names)}


def _percent(share: float) -> float:
    return round(100 * min(max(share, 0), 1), 2)


def _cell(value: object) -> str:
    return _cut(value if isinstance(value, str) else json.dumps(value))


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
