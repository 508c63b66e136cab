"""Gives the CLI direct access to the evaluations and data sets of the local home."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchline.client.evaluations import EvaluationService, as_fields
from batchline.client.interfaces import Data
from batchline.codecs.files.folders import as_one_file
from batchline.core.names import parse_ref
from inference.jobs.local import check_redis
from inference.quality.evaluation import datasets, lifecycle
from inference.quality.evaluation.describe import describe_dataset, describe_evaluation
from registry.versions.resolve import find_model, resolve

_WHO = "cli"


class LocalEvaluations(EvaluationService):
    """Evaluates on this home, whose web process runs the jobs."""

    def start(self, ref: str, file: Path | None, options: Mapping[str, Any]) -> Data:
        version = resolve(parse_ref(ref))
        check_redis()
        with _opened(file) as sent:
            row = lifecycle.start(version, sent, as_fields(options), _WHO)
        return dict(describe_evaluation(row))

    def evaluation(self, name: str, evaluation_id: str) -> Data:
        return dict(describe_evaluation(lifecycle.find_evaluation(find_model(name), evaluation_id)))

    def evaluations(self, name: str, version: int | None = None, dataset: str = "") -> list[Data]:
        rows = lifecycle.evaluations_of(find_model(name), version, dataset)
        return [dict(describe_evaluation(row)) for row in rows]

    def delete_evaluation(self, name: str, evaluation_id: str) -> None:
        lifecycle.delete_evaluation(lifecycle.find_evaluation(find_model(name), evaluation_id))

    def keep(self, model: str, file: Path, options: Mapping[str, Any], name: str = "") -> Data:
        with _opened(file) as sent:
            row = datasets.keep_dataset(find_model(model), sent, as_fields(options), _WHO, name)
        return dict(describe_dataset(row))

    def datasets(self, name: str) -> list[Data]:
        return [dict(describe_dataset(row)) for row in datasets.kept_by(find_model(name))]

    def delete_dataset(self, name: str, dataset: str) -> None:
        datasets.delete_dataset(datasets.find_dataset(find_model(name), dataset))


@contextmanager
def _opened(path: Path | None) -> Iterator[datasets.Sent]:
    if path is None:
        yield []
        return
    with as_one_file(path) as one, one.open("rb") as file:
        yield [(one.name, file)]
