"""Adds requirements to aliases, and checks versions against them."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from batchline.client.evaluations import (
    EvaluationService,
    RemoteEvaluations,
    as_fields,
    as_file,
    names_dataset,
)
from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry
from batchline.client.registering import WORKER_WAIT_SECONDS
from batchline.core.config.options import to_data
from batchline.core.errors import BadRequest, BatchlineError, Unavailable
from batchline.core.names import check_name
from batchline.core.releases.requirements import RequirementTerms, parse_terms

# Takes the fields of the API's `check`, and returns how the version stands so far.
Ask = Callable[..., Any]


def require(
    registry: RemoteRegistry,
    /,
    name: str,
    alias: str,
    data: Any,
    *,
    reason: str = "",
    **fields: Any,
) -> Data:
    """Make every move of an alias meet a bound on a metric, and return the requirement.

    `data` is a file, a folder, a DataFrame or the name of a kept data set. `fields` are `metric`,
    `min`, `max`, `max_drop` and `max_failed`, and the data set's options, such as `label`.
    """
    terms = take_terms(fields)
    with kept(RemoteEvaluations(registry), name, data, fields) as dataset:
        return registry.add_requirement(name, alias, reason=reason, **terms | {"dataset": dataset})


def take_terms(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove a requirement's terms from `fields`, and return them, before any file is sent."""
    given = {name: fields.pop(name, None) for name in RequirementTerms.__struct_fields__}
    return dict(to_data(parse_terms(given | {"dataset": ""})))


@contextmanager
def kept(
    service: EvaluationService, model: str, data: Any, options: Mapping[str, Any]
) -> Iterator[str]:
    """Provide the name of a kept data set. One that is kept for this goes if the block raises."""
    before = {each["name"]: each["options"] for each in service.datasets(model)}
    if names_dataset(data):
        if data not in before:
            has = ", ".join(before) or "none"
            raise BadRequest(f"no file {data!r}, and no such data set; {model} keeps {has}")
        own = as_fields(before[data])
        for key, value in as_fields(options).items():
            if own.get(key) != value:
                message = f"the data set {data} was kept with {own.get(key)!r}; give its file again"
                raise BadRequest(message, key)
        yield data
        return
    with as_file(data) as file:
        name = service.keep(model, file, options)["name"]
    try:
        yield name
    except BatchlineError:
        if name not in before:
            with suppress(BatchlineError):
                service.delete_dataset(model, name)
        raise


def check_alias(
    registry: RemoteRegistry, /, name: str, alias: str, version: int, dataset: str = ""
) -> Data:
    """Return whether a version meets an alias's requirements, with both versions' metrics.

    It waits for the evaluations. A kept `dataset` is compared too, although it is not required.
    """
    return wait_for_check(partial(ask, registry, name, alias), version, dataset)


def ask(registry: RemoteRegistry, name: str, alias: str, **body: Any) -> Any:
    route = f"models/{check_name(name, 'model')}/aliases/{check_name(alias, 'alias')}/check"
    return registry.connection.call("POST", route, json=body)


def wait_for_check(ask: Ask, version: int, dataset: str = "") -> Data:
    """Ask until the check is complete. Raise Unavailable if its evaluations long stand still."""
    found: Data = ask(version=version, dataset=dataset, retry=True)
    started = progressed = time.monotonic()
    while not all(each["complete"] for each in found["datasets"]):
        now = time.monotonic()
        if not found["warning"]:
            progressed = now
        elif now - progressed > WORKER_WAIT_SECONDS:
            raise Unavailable(f"the evaluation cannot go on: {found['warning']}")
        time.sleep(min(0.1 + (now - started) / 20, 1))
        found = ask(version=version, dataset=dataset)
    return found
