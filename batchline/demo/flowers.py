"""Makes up the flowers on which docs/howto/check-quality.md evaluates the demo and finds drift."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from batchline.core.data.tensors import Array

# Each species' typical measurements. A flower varies in size as a whole, and in each part.
_TYPICAL = {
    "setosa": (5.0, 3.4, 1.5, 0.25),
    "versicolor": (5.9, 2.8, 4.3, 1.3),
    "virginica": (6.6, 3.0, 5.6, 2.0),
}
_PETAL_LENGTH = 2


def write_files(folder: Path, columns: Sequence[str]) -> None:
    """Write labelled flowers, and a later request whose petals are too long, with its labels."""
    folder.mkdir(exist_ok=True)
    species, sizes = _flowers(600, seed=1)
    rows = [[*row, name] for row, name in zip(sizes.round(1).tolist(), species, strict=True)]
    _write_table(folder / "flowers.csv", [*columns, "species"], rows)

    species, sizes = _flowers(300, seed=2)
    sizes[:, _PETAL_LENGTH] += 1
    ids = [f"flower-{number}" for number in range(1, len(species) + 1)]
    items = [
        {"id": id, "inputs": {"measurements": row}}
        for id, row in zip(ids, sizes.round(1).tolist(), strict=True)
    ]
    (folder / "request.json").write_text(json.dumps({"items": items}))
    _write_table(folder / "labels.csv", ["id", "label"], zip(ids, species, strict=True))


def _flowers(count: int, seed: int) -> tuple[list[str], Array]:
    chance = np.random.default_rng(seed)
    species = list(_TYPICAL) * (count // len(_TYPICAL))
    scale = chance.normal(1, 0.06, (count, 1)) * chance.normal(1, 0.05, (count, 4))
    return species, np.array([_TYPICAL[name] for name in species]) * scale


def _write_table(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
