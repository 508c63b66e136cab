"""Finds which of a booster's columns hold categories, and which value each code stands for."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from batchline.core.config.version_config import RAW, VersionConfig
from batchline.core.data.checks import listed
from batchline.core.errors import InvalidConfig

# By the number that XGBoost gives the type of a column's categories.
_INTEGERS = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), start=9))


@dataclass
class Categories:
    """A booster's categorical columns. `values` lists each one's values in the order of codes."""

    values: dict[str, Any] = field(default_factory=dict)
    # The columns for which the library refuses any other value. Elsewhere it counts as missing.
    closed: set[str] = field(default_factory=set)
    # What a new version must declare. A stored one serves the items that it does not bear on.
    question: InvalidConfig | None = None
    # Columns that are read as numbers, and the values that suggest they hold categories instead.
    rivals: dict[str, list[Any]] = field(default_factory=dict)

    def update(self, other: "Categories") -> None:
        self.values |= other.values
        self.closed |= other.closed
        self.question = self.question or other.question
        self.rivals |= other.rivals


def of_xgboost(booster: Any, names: Sequence[str | None], config: VersionConfig) -> Categories:
    """Read the categories from the model, or else from the options or the signature.

    `names` has the input that feeds each of the booster's columns, or None where none does.
    """
    kinds = zip(names, booster.feature_types or (), strict=False)
    coded = {name: at for at, (name, kind) in enumerate(kinds) if name and kind == "c"}
    declared = config.runtime_options.get("categories", {})
    for name in declared.keys() - coded.keys():
        problem = f"{name} is not among the model's categorical columns: {listed(coded)}"
        raise InvalidConfig(problem, "runtime_options.categories")
    in_signature = {s.model_name: s.categories for s in config.signature.inputs if s.categories}
    found = Categories(closed=set(coded))
    recorded = _recorded(booster) if coded else []
    for name, position in coded.items():
        column = recorded[position] if position < len(recorded) else {"values": []}
        values, given = _decoded(column), declared.get(name)
        if len(values):
            if given is not None and list(given) != list(values):
                problem = f"the model's categories of {name} are {listed(values)}"
                raise InvalidConfig(problem, "runtime_options.categories")
            found.values[name] = values
        elif (given := given or in_signature.get(name)) is not None:
            # The file still shows how many there were, though it cut their names short.
            if (count := len(column.get("offsets", ())) - 1) > 0 and count != len(given):
                problem = f"the model has {count} categories of {name}, not {len(given)}"
                raise InvalidConfig(f"{problem}; give those of the frame that it was trained on")
            found.values[name] = list(given)
        # Without names it was trained on an array, whose numbers were codes already.
        elif booster.feature_names and not _translator_codes(config, name):
            found.question = InvalidConfig(
                f"the model does not hold the categories of {name} in full, and takes only their "
                "positions; register it with its training frame as the example, or with "
                f"`runtime_options: {{categories: {{{name}: [...]}}}}`"
                f", listing them as `frame[{name!r}].cat.categories` did in training"
            )
            # A caller who sent a number as the category itself would get another one's answer.
            if not column["values"]:
                raise found.question
    return found


def _recorded(booster: Any) -> list[dict[str, Any]]:
    """Return the categories that XGBoost 3.1 and later keep in the model, read from its JSON."""
    # Older models hold NaN, which only Python's own reader takes.
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    return list(trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", []))


def _decoded(column: Mapping[str, Any]) -> Any:
    values = column["values"]
    if "offsets" not in column:
        return np.array(values, _INTEGERS.get(column.get("type", 0), "i8"))
    if not all(0 <= byte < 128 for byte in values):
        # XGBoost counts characters where it means bytes, and so cuts such names short.
        return []
    return [bytes(values[start:stop]).decode() for start, stop in pairwise(column["offsets"])]


def _translator_codes(config: VersionConfig, name: str) -> bool:
    """Return whether the version's translator turns this column's categories into codes."""
    translator = (config.translator or RAW).name
    return name in table_categories(config) if translator == "table" else translator != RAW.name


def table_categories(config: VersionConfig) -> dict[str, list[Any]]:
    """Return the categories that a `table` translator lists, by the model's name for the column."""
    choice = config.translator or RAW
    columns = choice.options.get("columns", ()) if choice.name == "table" else ()
    in_model = {spec.name: spec.model_name for spec in config.signature.inputs}
    return {
        in_model.get(column["name"]) or column["name"]: column["categories"]
        for column in columns
        if isinstance(column, dict) and column.get("categories") and "name" in column
    }


def of_lightgbm(booster: Any, names: Sequence[str | None], config: VersionConfig) -> Categories:
    """Match the model's lists of categories to its columns. `names` is as for `of_xgboost`.

    It has a list for each pandas column of the dtype category, in order, and does not say which
    columns those were. They need not be its `categorical_feature`, which leaves out an ordered
    category and can name a column of integers. So the range of each column's values decides.
    """
    lists = booster.pandas_categorical or []
    if not lists or not any(names):
        return Categories()
    own = booster.feature_name()
    names = [*names, *[None] * (len(own) - len(names))]
    columns = _LightgbmColumns(booster, lists)
    texts = {s.model_name: s.datatype == "STRING" for s in config.signature.inputs}

    def may_hold(which: int, position: int) -> bool:
        is_text = _is_text(lists[which])
        agrees = texts.get(names[position] or "", is_text) == is_text
        return agrees and columns.has_codes_of(which, position)

    found = Categories()
    categorical = {spec.model_name for spec in config.signature.inputs if spec.categorical}
    in_signature = [position for position, name in enumerate(names) if name in categorical]
    if declared := config.runtime_options.get("category_columns"):
        wanted = {name.replace(" ", "_") for name in declared}
        chosen = [position for position, name in enumerate(own) if name in wanted]
        if len(chosen) != len(lists) or not all(map(may_hold, range(len(lists)), chosen)):
            raise InvalidConfig(f"these do not fit: {columns}", "runtime_options.category_columns")
    elif len(in_signature) == len(lists) and all(map(may_hold, range(len(lists)), in_signature)):
        chosen = in_signature
    else:
        options = columns.places(may_hold)
        chosen = _likeliest(options, columns.marked)
        # Unless told otherwise, LightGBM marks the unordered categories and nothing else.
        among_marked = _in_order([[p for p in ps if p in columns.marked] for ps in options])
        one_way = all(len(places) == 1 for places in among_marked)
        usual = columns.marked if one_way or set(columns.marked) <= set(chosen) else []
        question = InvalidConfig(
            f"{columns}, and does not say which columns had them; register it with its training "
            "frame as the example, or with `runtime_options: {category_columns: [...]}`, naming "
            "every column of the dtype category"
            + "".join(f", one of {listed(own[p] for p in ps)}" for ps in options[:20])
        )
        if not options:
            raise question
        for values, places, position in zip(lists, options, chosen, strict=True):
            # A text in the wrong column is refused, and a code that is its own value is harmless.
            if len(places) > 1 and (needs_coding(values) or position not in usual):
                found.question = question
                rivals = [names[p] for p in places if p != position and needs_coding(values)]
                # On the usual reading, the other columns had these numbers in training too.
                ordinary = range(len(values) if position in usual else 0)
                telling = [value for value in values if value not in ordinary]
                found.rivals |= {name: telling for name in rivals if name}
    found.values = {
        name: values for at, values in zip(chosen, lists, strict=True) if (name := names[at])
    }
    return found


class _LightgbmColumns:
    """What a LightGBM model records of the values that its columns had in training."""

    def __init__(self, booster: Any, lists: Sequence[Sequence[Any]]) -> None:
        self._lists = lists
        head = booster.model_to_string(num_iteration=1)
        infos = head.partition("\nfeature_infos=")[2].partition("\n")[0].split()
        # A range, or a categorical feature's values with -1 for missing. A constant has neither.
        self._seen = [
            [] if info == "none" else [float(n) for n in info.strip("[]").split(":") if n]
            for info in infos
        ]
        # Older releases leave a loaded booster's `params` without them.
        marked = re.search(r"^\[categorical_feature: ([\d,]+)\]", head, re.MULTILINE)
        self.marked = sorted(map(int, marked[1].split(","))) if marked else []
        self._marked_fit = len(self.marked) == len(lists) and all(
            map(self.has_codes_of, range(len(lists)), self.marked)
        )

    def __str__(self) -> str:
        shown = "; ".join(listed(values[:5]) for values in self._lists[:20])
        return f"the model has {len(self._lists)} lists of categories ({shown})"

    def has_codes_of(self, which: int, position: int) -> bool:
        lowest = -1 if position in self.marked else 0
        size = len(self._lists[which])
        return all(value.is_integer() and lowest <= value < size for value in self._seen[position])

    def places(self, may_hold: Callable[[int, int], bool]) -> list[list[int]]:
        """Return the columns that each list can belong to, or nothing if the lists fit nowhere."""
        fitting = [
            list(filter(partial(may_hold, which), range(len(self._seen))))
            for which in range(len(self._lists))
        ]
        for leniency in range(3):
            places = [
                [position for position in positions if self._stretch(which, position) <= leniency]
                for which, positions in enumerate(fitting)
            ]
            if all(places := _in_order(places)):
                return places
        return []

    def _stretch(self, which: int, position: int) -> int:
        """Rate how badly a column fits a list: 0 well, 1 it is constant, 2 it lacks top codes."""
        # A categorical feature does not record its rare codes, so it may lack the top ones.
        if position in self.marked and (not self._marked_fit or position == self.marked[which]):
            return 0
        if not self._seen[position]:
            return 1
        top: float = len(self._lists[which]) - 1
        if len(self.marked) == len(self._lists):
            top = min(top, max(self._seen[self.marked[which]], default=top))
        return 0 if max(self._seen[position]) >= top else 2


def _in_order(places: list[list[int]]) -> list[list[int]]:
    """Keep the places at which each list can stand after the last one and before the next."""
    for which in range(1, len(places)):
        places[which] = [p for p in places[which] if p > min(places[which - 1], default=p)]
    for which in reversed(range(len(places) - 1)):
        places[which] = [p for p in places[which] if p < max(places[which + 1], default=p)]
    return places


def _likeliest(options: list[list[int]], marked: Sequence[int]) -> list[int]:
    """Choose a column for each list: after the last one's, and categorical if possible."""
    chosen = [-1]
    for places in options:
        free = [place for place in places if place > chosen[-1]]
        chosen.append(next((place for place in free if place in marked), free[0]))
    return chosen[1:]


def needs_coding(values: Sequence[Any]) -> bool:
    """Return whether these categories are numbers that could be mistaken for each other's codes."""
    return not _is_text(values) and list(values) != list(range(len(values)))


def _is_text(values: Sequence[Any]) -> bool:
    return any(isinstance(value, str) for value in values)
