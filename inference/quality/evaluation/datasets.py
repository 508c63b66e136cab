"""Stores, finds and deletes a model's data sets."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import IO, Any

import msgspec
from django.core.files.storage import FileSystemStorage, storages
from django.db import transaction
from django.db.models import ProtectedError, QuerySet, RestrictedError
from django.utils.text import slugify

from batchline.core.errors import BadRequest, BatchlineError, Conflict, NotFound
from batchline.core.names import check_name
from inference.jobs import lifecycle as jobs
from inference.quality.evaluation.options import given_options, parse
from registry.artifacts import version_files
from registry.artifacts.storage import bucket_errors, download
from registry.models import Artifact, Dataset, Evaluation, RegisteredModel
from registry.models.fields import storable

MAX_DATASETS = 100
# Files, each with its name.
Sent = Sequence[tuple[str, IO[bytes]]]


def keep_dataset(
    model: RegisteredModel, sent: Sent, fields: Mapping[str, Any], who: str, name: str = ""
) -> Dataset:
    """Keep a file with a model, or return the data set that has that file and those options.

    Without a `name` it gets the file's, and a number if that is taken.
    """
    if not fields.get("label"):
        raise BadRequest("name the column that holds the labels, with the option `label`")
    with uploaded(model, sent, fields, who, name) as dataset, transaction.atomic():
        RegisteredModel.lock(model.pk)
        kept = [] if name else list(kept_by(model))
        for each in kept:
            if (each.digest, each.options) == (dataset.digest, dataset.options):
                return each
        stem, taken = dataset.name[:58], {each.name for each in kept}
        names = chain([dataset.name], (f"{stem}-{number}" for number in count(2)))
        dataset.name = next(each for each in names if each not in taken)
        return save_kept(dataset)


@contextmanager
def uploaded(
    model: RegisteredModel, sent: Sent, fields: Mapping[str, Any], who: str, name: str = ""
) -> Iterator[Dataset]:
    """Store a file, and provide its unsaved data set. Unless that is saved, the file is deleted."""
    given = given_options(fields)
    if name:
        check_name(name, "data set")
    if not sent:
        raise BadRequest("give a file of labelled rows, or a kept data set", "file")
    jobs.check_size(sum(file.seek(0, 2) for _, file in sent))
    with jobs.as_one(sent, parse(given).job) as (file_name, file, options):
        assert file
        file.seek(0)
        artifact = version_files.store_file("rows", file)
    try:
        yield Dataset(
            model=model,
            name=name or _name_of(file_name),
            kept=False,
            artifact=artifact,
            file_name=storable(file_name)[-255:],
            digest=artifact.digest,
            options_json=options_text(given | {"input_format": options.input_format}),
            created_by=storable(who)[:200],
        )
    finally:
        version_files.delete_if_unused(artifact)


def save_kept(dataset: Dataset) -> Dataset:
    """Save a data set as kept, in the caller's transaction, or return the one that it repeats."""
    if earlier := check_name_free(dataset):
        return earlier
    dataset.kept = True
    dataset.save()
    return dataset


def check_name_free(dataset: Dataset) -> Dataset | None:
    """Raise Conflict unless a data set can be kept by its name. Return the one that it repeats."""
    RegisteredModel.lock(dataset.model_id)
    kept = kept_by(dataset.model)
    earlier = kept.filter(name=dataset.name).first()
    if earlier is None and kept.count() >= MAX_DATASETS:
        raise Conflict(f"{dataset.model} keeps {MAX_DATASETS} data sets; delete one")
    if earlier and (earlier.digest, earlier.options) != (dataset.digest, dataset.options):
        other = "options" if earlier.digest == dataset.digest else "rows"
        raise Conflict(
            f"{dataset.model} keeps a data set {dataset.name} with other {other}; choose another "
            "name, or delete that one"
        )
    return earlier


def kept_by(model: RegisteredModel) -> QuerySet[Dataset]:
    return model.datasets.filter(kept=True).select_related("artifact")


def find_dataset(model: RegisteredModel, name: str) -> Dataset:
    kept = {each.name: each for each in kept_by(model)}
    if name not in kept:
        has = ", ".join(kept) or "none"
        raise NotFound(f"no file or data set {name[:80]!r}; the data sets of {model} are: {has}")
    return kept[name]


@transaction.atomic
def delete_dataset(dataset: Dataset) -> None:
    """Delete a data set, and each row's results on it. The evaluations and their metrics stay."""
    RegisteredModel.lock(dataset.model_id)
    evaluations = Evaluation.objects.filter(dataset=dataset)
    if running := evaluations.filter(status=Evaluation.Status.RUNNING).first():
        raise Conflict(f"{dataset} cannot be deleted: it is needed by the {running}")
    results = list(Artifact.objects.filter(evaluation__dataset=dataset))
    evaluations.update(results=None)
    try:
        Dataset.objects.filter(pk=dataset.pk).delete()
    except (ProtectedError, RestrictedError) as error:
        users = " and ".join(sorted(map(str, error.args[1])))
        raise Conflict(f"{dataset} cannot be deleted: it is needed by {users}") from None
    for artifact in results:
        version_files.delete_if_unused(artifact)


def local_copy(artifact: Artifact, folder: Path) -> Path:
    """Return a data set's or results' file on this machine: itself, or a copy of it in `folder`.

    The cache of versions' files is not used, since a copy there would outlive a deletion.
    """
    storage, name = storages["default"], f"{artifact.uid}/{artifact.paths[0]}"
    try:
        if isinstance(storage, FileSystemStorage):
            return Path(storage.path(name)).resolve(strict=True)
        with bucket_errors():
            download(name, folder / artifact.uid)
    except FileNotFoundError:
        raise BatchlineError(f"{name} is missing from the artifact store") from None
    return folder / artifact.uid


def options_text(given: Mapping[str, Any]) -> str:
    return msgspec.json.encode(given, order="sorted").decode()


def _name_of(file_name: str) -> str:
    """Return a valid name like the file's, such as `test-2024` for `Test 2024.csv.gz`."""
    path = PurePosixPath(file_name.removesuffix(".gz"))
    name = slugify(path.stem.replace(".", "-"))
    return (name if name[:1].isalpha() else f"data-{name}")[:63].rstrip("-")
