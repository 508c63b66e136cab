"""Plans the changes of a model itself, and of its data sets."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from batchline.client.evaluations import EvaluationService, as_fields
from batchline.client.interfaces import Data, Registry
from batchline.codecs.files.folders import as_one_file
from batchline.core.config.options import to_data
from batchline.core.errors import Conflict, InvalidConfig
from registry.apply.changes import Change
from registry.apply.installed import InstalledModel
from registry.apply.spec import DatasetSpec, ModelSpec, at
from registry.apply.wanted import sha256_of


def team_changes(
    registry: Registry, spec: ModelSpec, installed: InstalledModel, prune: bool
) -> Iterator[Change]:
    """Plan the move of a model that exists to another team."""
    name, now = installed.name, installed.data
    # A new model that names no team gets that of the key, if the key has one.
    has_team = now.get("team") if spec.team is None else spec.team
    if spec.shared_with and not has_team and (now or spec.team == "" or not registry.teams()):
        problem = "it has no team, so any pipeline may call it"
        raise InvalidConfig(problem, f"models.{name}.shared_with")
    if spec.team in (None, now.get("team") or ""):
        return
    teams = [team["name"] for team in registry.teams()]
    if spec.team and spec.team not in teams:
        advice = f"you reach {', '.join(teams)}" if teams else "`batchline team create` makes one"
        problem = f"no team {spec.team!r}; {advice}"
        raise InvalidConfig(problem, f"models.{name}.team")
    if now:
        shared = _shared(spec, now, prune) if spec.team else []
        run = partial(registry.edit_model, name, team=spec.team, shared_with=shared)
        summary = f"give it to the team {spec.team}" if spec.team else "take it from its team"
        yield Change(
            "change", name, summary, run, in_words({"shared_with": shared} if shared else {})
        )


def model_changes(
    registry: Registry, spec: ModelSpec, installed: InstalledModel, prune: bool
) -> Iterator[Change]:
    name, now = installed.name, installed.data
    if not now:
        summary = "create the model" + (f", for the team {spec.team}" if spec.team else "")
        yield Change("add", name, summary, partial(_create, registry, name, spec.team or ""))
    edit: Data = {}
    if spec.description not in (None, now.get("description", "")):
        edit["description"] = spec.description
    keeps_team = not now or spec.team in (None, now["team"] or "")
    if keeps_team and (shared := _shared(spec, now, prune)) != sorted(now.get("shared_with", ())):
        edit["shared_with"] = shared
    tags, names = now.get("tags", {}), now.get("other_names", [])
    # The callers of a protected model keep their names for it.
    drops = prune and not any(alias["protected"] for alias in installed.aliases.values())
    lists = {
        "tags": {tag: None for tag in tags if prune and tag not in spec.tags}
        | {tag: value for tag, value in spec.tags.items() if tags.get(tag) != value},
        "add_other_names": [other for other in spec.other_names if other not in names],
        "remove_other_names": [other for other in names if drops and other not in spec.other_names],
    }
    edit |= {key: value for key, value in lists.items() if value}
    if edit:
        run = partial(registry.edit_model, name, **edit)
        yield Change("change", name, "edit the model", run, in_words(edit))


def dataset_changes(
    evaluations: EvaluationService, spec: ModelSpec, installed: InstalledModel, folder: Path
) -> Iterator[Change]:
    model = installed.name
    for name, dataset in spec.datasets.items():
        options = to_data(dataset)
        path, now = folder / options.pop("file"), installed.datasets.get(name)
        options.pop("digest", None)
        with at(f"models.{model}.datasets.{name}"):
            digest = _digest(dataset, path, is_kept=now is not None)
            if now is None:
                run = partial(evaluations.keep, model, path, options, name)
                yield Change("add", model, f"keep {dataset.file} as the data set {name}", run)
                continue
            # The suffix gives the format, unless the spec names it.
            read_as = {"input_format": now["options"].get("input_format")} | options
            same_rows = digest == f"sha256:{now['digest']}"
            if not same_rows or as_fields(read_as) != as_fields(now["options"]):
                raise Conflict(
                    f"{model} keeps a data set of this name with other "
                    f"{'options' if same_rows else 'rows'}. A data set never changes, so give this "
                    "one a new name"
                )


def in_words(edit: Data, prefix: str = "") -> list[str]:
    """Return a line for each value of an edit, in which None removes."""
    lines = []
    for key, value in edit.items():
        if isinstance(value, dict) and not prefix:
            lines += in_words(value, f"{key}.")
        else:
            lines.append(f"{prefix}{key}: {'removed' if value is None else f'{value!r:.80}'}")
    return lines


def _shared(spec: ModelSpec, now: Data, prune: bool) -> list[str]:
    """Return the teams to share a model with. What one team agreed to does not bind the next."""
    stays = not prune and spec.team in (None, now.get("team"))
    teams = {*spec.shared_with, *(now.get("shared_with", ()) if stays else ())}
    return sorted(teams - {spec.team or now.get("team")})


def _create(registry: Registry, name: str, team: str) -> None:
    try:
        registry.create_model(name, team)
    except Conflict:
        # Another run may just have made it.
        if name not in (model["name"] for model in registry.models()):
            raise


def _digest(dataset: DatasetSpec, path: Path, is_kept: bool) -> str:
    """Return the digest of a data set. With a digest in the spec, a kept one needs no file."""
    if not path.exists():
        if is_kept and dataset.digest:
            return dataset.digest
        raise InvalidConfig(
            f"no file {path}, and the installation lacks the data set; put it there"
        )
    with as_one_file(path) as file:
        found = f"sha256:{sha256_of(file)}"
    if dataset.digest not in (None, found):
        raise InvalidConfig(f"expected {dataset.digest}, but {path} has {found}", "digest")
    return found
