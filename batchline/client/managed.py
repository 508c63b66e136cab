"""Lists the management calls once, for both `Client` and `AsyncClient`.

Each is a blocking function whose first argument is the registry, and which the commands use too.
`AsyncClient` runs it in a thread.
"""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from batchline.client import (
    challengers,
    downloading,
    drift,
    optimizing,
    prediction_log,
    reports,
    tuning,
)
from batchline.client import evaluations as evaluating
from batchline.client.feedback import feedback, feedback_file, quality
from batchline.client.management import RemoteRegistry
from batchline.client.mlflow_import import importer
from batchline.client.requirements import check_alias, require
from batchline.client.versions import delete_version, edit_version, version

P = ParamSpec("P")
T = TypeVar("T")


class _Awaited(Protocol):
    async def __aenter__(self) -> Any: ...


class _ManagementCall(Generic[P, T]):
    """A method that passes the client's `_registry` to a function. On `AsyncClient`, await it."""

    def __init__(self, function: Callable[Concatenate[RemoteRegistry, P], T]) -> None:
        @wraps(function)
        def blocking(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return function(client._registry, *args, **kwargs)

        @wraps(function)
        async def awaited(client: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await asyncio.to_thread(blocking, client, *args, **kwargs)

        # A registry's method has its docstring on the interface.
        blocking.__doc__ = awaited.__doc__ = inspect.getdoc(function)
        self._blocking, self._awaited = blocking, awaited

    @overload
    def __get__(self, client: _Awaited, kind: type) -> Callable[P, Coroutine[Any, Any, T]]: ...

    @overload
    def __get__(self, client: object, kind: type) -> Callable[P, T]: ...

    def __get__(self, client: object, kind: type) -> Any:
        method: Any = self._awaited if hasattr(kind, "__aenter__") else self._blocking
        return method.__get__(client, kind)


class ManagementCalls:
    """What the commands do on a server, as methods of a client that has a `_registry`."""

    models = _ManagementCall(RemoteRegistry.models)
    model = _ManagementCall(RemoteRegistry.model)
    edit_model = _ManagementCall(RemoteRegistry.edit_model)
    name_changes = _ManagementCall(RemoteRegistry.name_changes)
    team_changes = _ManagementCall(RemoteRegistry.team_changes)
    delete_model = _ManagementCall(RemoteRegistry.delete_model)
    import_mlflow = _ManagementCall(importer.import_mlflow)

    versions = _ManagementCall(RemoteRegistry.versions)
    version = _ManagementCall(version)
    edit_version = _ManagementCall(edit_version)
    delete_version = _ManagementCall(delete_version)
    download = _ManagementCall(downloading.download)
    tune = _ManagementCall(tuning.tune)
    optimize = _ManagementCall(optimizing.optimize)
    optimization = _ManagementCall(RemoteRegistry.optimization)
    cancel_optimization = _ManagementCall(RemoteRegistry.cancel_optimization)
    collect = _ManagementCall(RemoteRegistry.collect)

    evaluate = _ManagementCall(evaluating.evaluate)
    evaluation = _ManagementCall(evaluating.evaluation)
    evaluations = _ManagementCall(evaluating.evaluations)
    delete_evaluation = _ManagementCall(evaluating.delete_evaluation)
    keep_dataset = _ManagementCall(evaluating.keep_dataset)
    datasets = _ManagementCall(evaluating.datasets)
    delete_dataset = _ManagementCall(evaluating.delete_dataset)

    aliases = _ManagementCall(RemoteRegistry.aliases)
    moves = _ManagementCall(RemoteRegistry.moves)
    consequences = _ManagementCall(RemoteRegistry.consequences)
    remove_alias = _ManagementCall(RemoteRegistry.remove_alias)
    protect = _ManagementCall(RemoteRegistry.protect)
    pin_steps = _ManagementCall(RemoteRegistry.pin_steps)
    unprotect = _ManagementCall(RemoteRegistry.unprotect)
    decide = _ManagementCall(RemoteRegistry.decide)
    require = _ManagementCall(require)
    requirements = _ManagementCall(RemoteRegistry.requirements)
    remove_requirement = _ManagementCall(RemoteRegistry.remove_requirement)
    check_alias = _ManagementCall(check_alias)

    challenger = _ManagementCall(RemoteRegistry.challenger)
    set_challenger = _ManagementCall(challengers.set_challenger)
    stop_challenger = _ManagementCall(RemoteRegistry.stop_challenger)
    comparison = _ManagementCall(RemoteRegistry.comparison)
    forget_comparison = _ManagementCall(RemoteRegistry.forget_comparison)

    reference = _ManagementCall(drift.reference)
    set_reference = _ManagementCall(drift.set_reference)
    remove_reference = _ManagementCall(drift.remove_reference)
    ignore_drift = _ManagementCall(drift.ignore_drift)
    drift = _ManagementCall(drift.drift)

    feedback = _ManagementCall(feedback)
    feedback_file = _ManagementCall(feedback_file)
    quality = _ManagementCall(quality)

    teams = _ManagementCall(RemoteRegistry.teams)
    create_team = _ManagementCall(RemoteRegistry.create_team)
    edit_team = _ManagementCall(RemoteRegistry.edit_team)
    delete_team = _ManagementCall(RemoteRegistry.delete_team)

    keys = _ManagementCall(RemoteRegistry.keys)
    create_key = _ManagementCall(RemoteRegistry.create_key)
    edit_key = _ManagementCall(RemoteRegistry.edit_key)
    rotate_key = _ManagementCall(RemoteRegistry.rotate_key)
    revoke_key = _ManagementCall(RemoteRegistry.revoke_key)

    webhooks = _ManagementCall(RemoteRegistry.webhooks)
    add_webhook = _ManagementCall(RemoteRegistry.add_webhook)
    rotate_webhook = _ManagementCall(RemoteRegistry.rotate_webhook)
    remove_webhook = _ManagementCall(RemoteRegistry.remove_webhook)

    status = _ManagementCall(reports.status)
    traffic = _ManagementCall(reports.traffic)
    usage = _ManagementCall(reports.usage)
    failures = _ManagementCall(reports.failures)
    lookup = _ManagementCall(reports.lookup)

    log_status = _ManagementCall(prediction_log.log_status)
    export_log = _ManagementCall(prediction_log.export_log)
    delete_from_log = _ManagementCall(prediction_log.delete_from_log)
