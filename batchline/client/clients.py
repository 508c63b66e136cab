"""Defines `AsyncClient`, and `Client`, which runs the same methods on a blocking connection."""

import logging
import math
import os
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx

from batchline.client.base_connection import CONNECT_SECONDS, read_json
from batchline.client.blocking import blocking, blocking_iterator
from batchline.client.connection import AsyncConnection, Connection, named_in_environment
from batchline.client.inputs import (
    Inputs,
    as_names,
    header_value,
    idempotency_header,
    reply_headers,
    write_request,
)
from batchline.client.jobs import AsyncRemoteJobs, RemoteJobs
from batchline.client.managed import ManagementCalls
from batchline.client.management import RemoteRegistry
from batchline.client.mapping import map_items
from batchline.client.predicting import Send, predict_all
from batchline.client.registering import PendingVersionPoller, point_alias, send_version
from batchline.client.results import Result, Results, read_results
from batchline.client.sizing import RequestSize
from batchline.client.streaming import Token, read_tokens
from batchline.core.errors import Conflict
from batchline.core.metadata import Registration, plain_metadata
from batchline.core.names import check_name, parse_ref
from batchline.core.releases.policies import ROUTING_HEADER

if TYPE_CHECKING:
    from typing import Self

logger = logging.getLogger(__name__)

# Less than the minute after which proxies commonly give up on a silent server.
_POLL_SECONDS = 30
_SLACK_SECONDS = 30


class AsyncClient(ManagementCalls):
    """Calls a batchline server from asyncio. It takes the same arguments as `Client`."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        binary: bool = True,
        retries: int = 5,
        timeout: float | None = 660,
    ) -> None:
        self._attach(AsyncConnection(*_server(url, api_key), retries, timeout), binary)

    def _attach(self, connection: Connection | AsyncConnection, binary: bool) -> "Self":
        self._connection = connection
        self._binary = binary
        self.jobs = AsyncRemoteJobs(connection)
        return self

    async def predict(
        self,
        ref: str,
        inputs: Inputs,
        *,
        columns: Iterable[Any] | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        timeout_ms: int | None = None,
        routing_key: str | None = None,
    ) -> Results:
        """Run items, and return a result for each. Only an error of the whole request is raised.

        `inputs` is a list of items, a DataFrame with one item in each row, a dict or an array. A
        dict or an array is one item, or many if every input has one more axis than the signature
        says. `columns` names the DataFrame's columns that fill a vector input, in the model's
        order. Many items go in several requests, each of which has `timeout_ms`.
        """
        send = self._sender(columns, outputs, parameters, timeout_ms)
        return await predict_all(self._connection, send, ref, inputs, routing_key, timeout_ms)

    async def submit(
        self,
        ref: str,
        inputs: Inputs,
        *,
        columns: Iterable[Any] | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        timeout_ms: int | None = None,
        routing_key: str | None = None,
        callback_url: str | None = None,
        idempotency_key: str | None = None,
    ) -> str:
        """Store a request and return its id. If no item is valid, raise the first one's error."""
        options = {"outputs": outputs, "parameters": parameters, "timeout_ms": timeout_ms}
        headers = _routing_header(routing_key) | idempotency_header(idempotency_key)
        request = write_request(
            inputs, options | {"callback_url": callback_url}, self._binary, headers, columns
        )
        return await self._connection.exchange(
            "POST", _model_route(ref, "requests"), _read_id, repeatable=True, **request
        )

    async def poll(self, request_id: str) -> Results:
        """Return the results that a stored request has so far."""
        return await self._stored("GET", request_id)

    async def wait(self, request_id: str, timeout: float | None = None) -> Results:
        """Wait until a stored request is done, and return its results.

        After `timeout` seconds, raise TimeoutError. The request goes on running.
        """
        until = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            seconds = max(min(until - time.monotonic(), _POLL_SECONDS), 0)
            results = await self._stored(
                "GET", request_id, params={"wait": f"{seconds:.3f}"}, timeout=_timeout_for(seconds)
            )
            if results.status == "done":
                return results
            if time.monotonic() >= until:
                raise TimeoutError(f"the request {request_id} is still pending")

    async def cancel(self, request_id: str) -> Results:
        """End a stored request's open items with `Cancelled`, and return all its results."""
        return await self._stored("DELETE", request_id)

    def stream(
        self,
        ref: str,
        inputs: Mapping[str, Any] | Iterable[Mapping[str, Any]],
        *,
        parameters: Mapping[str, Any] | None = None,
        timeout_ms: int | None = None,
        routing_key: str | None = None,
    ) -> AsyncGenerator[Token, None]:
        """Yield generated text, a token at a time. A failed item's error is raised at the end.

        Closing the generator early cancels the request.
        """
        options = {"parameters": parameters, "timeout_ms": timeout_ms}
        request = write_request(inputs, options, False, _routing_header(routing_key))
        return read_tokens(self._connection, _model_route(ref, "stream"), **request)

    def map(
        self,
        ref: str,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        columns: Iterable[Any] | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        timeout_ms: int | None = None,
        routing_key: str | None = None,
        items_per_request: int = 64,
        concurrency: int = 4,
        progress: bool | Callable[[int], object] = False,
    ) -> AsyncGenerator[Result, None]:
        """Yield a result for each item, in order, with at most `concurrency` requests in flight.

        `progress` is True for a progress bar, or a function that is called with the number of items
        that have just finished.
        """
        send = self._sender(columns, outputs, parameters, timeout_ms)
        predict = partial(send, ref, routing_key)
        size = RequestSize(items_per_request)
        return map_items(self._connection, predict, items, size, concurrency, progress)

    async def register(
        self,
        name: str,
        source: Any,
        *,
        example: Any = None,
        keep_rows: bool = True,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        metrics: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        description: str | None = None,
        if_changed: bool = False,
        team: str = "",
        alias: str | None = None,
        reason: str = "",
        allow_breaking: bool = False,
        trust_code: bool = False,
        timeout: float | None = None,
    ) -> str:
        """Make the next version of `name`, wait until it is ready, and return `name@N`.

        `source` is a path or a list of them, an address, or a fitted model in memory. `example` is
        training data, which gives the signature. Some of its rows are sent with the model's
        answers, which the server must repeat, and with statistics. Without `keep_rows`, only names
        and dtypes are.

        With `if_changed`, a version that was registered with the same files and config is returned
        instead. It gets the metrics, params, tags, description and alias.

        A new model gets the key's team, unless a key that reaches all teams names a `team`.
        """
        if alias is not None:
            check_name(alias, "alias")
        connection = self._connection
        metadata = plain_metadata(description, tags, metrics, params)
        registration = Registration(**metadata, if_changed=if_changed, team=team)
        send = partial(
            send_version,
            connection.blocking,
            name,
            source,
            config,
            trust_code,
            registration,
            example,
            keep_rows,
        )
        number = await connection.in_thread(send)
        poller = PendingVersionPoller(self._registry, name, number, timeout, logger.info)
        while pause := await connection.in_thread(poller.poll):
            await connection.sleep(pause)
        if alias and alias not in poller.version["aliases"]:
            options = _move_options(reason, allow_breaking, None)
            move = await connection.in_thread(
                partial(point_alias, self._registry, name, alias, number, **options)
            )
            if move["status"] == "awaiting":
                raise Conflict(f"{name}@{number} is ready, but moving {alias} awaits approval")
        return f"{name}@{number}"

    async def logs(self, ref: str, *, after: str = "", limit: int | None = None) -> dict[str, Any]:
        """Return what a version printed or logged, as its `lines` and a `cursor`.

        Pass that cursor as `after` to get only newer lines. `limit` keeps the last lines.
        """
        read = partial(self._registry.logs, *parse_ref(ref), after, limit)
        return await self._connection.in_thread(read)

    async def set_alias(
        self,
        name: str,
        alias: str,
        version: int,
        *,
        reason: str = "",
        allow_breaking: bool = False,
        expected_version: int | None = None,
    ) -> dict[str, Any]:
        """Move an alias to a version, and return the move once it is live.

        For a protected alias, return the move with the status `awaiting`.
        """
        options = _move_options(reason, allow_breaking, expected_version)
        move = partial(self._registry.set_alias, name, alias, version, **options)
        return await self._connection.in_thread(move)

    async def roll_back(
        self,
        name: str,
        alias: str,
        *,
        reason: str = "",
        expected_version: int | None = None,
    ) -> dict[str, Any]:
        """Undo an alias's latest move, and return as `set_alias` does."""
        options = _move_options(reason, False, expected_version)
        return await self._connection.in_thread(
            partial(self._registry.roll_back, name, alias, **options)
        )

    async def close(self) -> None:
        """Close the client's connections."""
        await self._connection.close()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _registry(self) -> RemoteRegistry:
        return RemoteRegistry(self._connection.blocking)

    def _sender(
        self,
        columns: Iterable[Any] | None,
        outputs: Sequence[str] | None,
        parameters: Mapping[str, Any] | None,
        timeout_ms: int | None,
    ) -> Send:
        """Return a function that sends one request to `predict`, with these options."""
        names = None if columns is None else as_names(columns)
        options = {"outputs": outputs, "parameters": parameters, "timeout_ms": timeout_ms}

        async def send(ref: str, routing_key: str | None, inputs: Inputs) -> Results:
            headers = _routing_header(routing_key)
            request = write_request(inputs, options, self._binary, headers, names)
            if timeout_ms:
                request["timeout"] = _timeout_for(timeout_ms / 1000)
            # The server itself may run an item twice, so a second attempt risks nothing new.
            return await self._connection.exchange(
                "POST", _model_route(ref, "predict"), _read_timed, repeatable=True, **request
            )

        return send

    async def _stored(self, method: str, request_id: str, **request: Any) -> Results:
        path = f"requests/{quote(request_id, safe='', errors='replace')}"
        headers = reply_headers(self._binary)
        return await self._connection.exchange(
            method, path, read_results, repeatable=True, headers=headers, **request
        )


class Client(ManagementCalls):
    """Calls a batchline server, and blocks until it answers. Threads may share one client.

    `url` and `api_key` default to BATCHLINE_URL and BATCHLINE_API_KEY. `retries` is how often a
    call that is safe to repeat is tried again. `timeout` is how many seconds of silence end a call.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        binary: bool = True,
        retries: int = 5,
        timeout: float | None = 660,
    ) -> None:
        connection = Connection(*_server(url, api_key), retries, timeout)
        self._async = object.__new__(AsyncClient)._attach(connection, binary)
        self._registry = RemoteRegistry(connection)
        self.jobs = RemoteJobs(connection)

    predict = blocking(AsyncClient.predict)
    submit = blocking(AsyncClient.submit)
    poll = blocking(AsyncClient.poll)
    wait = blocking(AsyncClient.wait)
    cancel = blocking(AsyncClient.cancel)
    stream = blocking_iterator(AsyncClient.stream)
    map = blocking_iterator(AsyncClient.map)
    register = blocking(AsyncClient.register)
    logs = blocking(AsyncClient.logs)
    set_alias = blocking(AsyncClient.set_alias)
    roll_back = blocking(AsyncClient.roll_back)
    close = blocking(AsyncClient.close)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _server(url: str | None, api_key: str | None) -> tuple[str, str]:
    named_url, named_key = named_in_environment()
    return url or named_url, api_key or named_key


def _move_options(
    reason: str, allow_breaking: bool, expected_version: int | None
) -> dict[str, Any]:
    options = {"reason": reason, "allow_breaking": allow_breaking}
    given: dict[str, Any] = {name: value for name, value in options.items() if value}
    return given if expected_version is None else given | {"expected_version": expected_version}


def _model_route(ref: str, action: str) -> str:
    parse_ref(ref)
    return f"models/{ref}/{action}"


def _routing_header(routing_key: str | None) -> dict[str, bytes]:
    return {ROUTING_HEADER: header_value(routing_key)} if routing_key else {}


def _timeout_for(seconds: float) -> httpx.Timeout:
    """Return the HTTP timeout for a call that the server answers within `seconds`."""
    return httpx.Timeout(seconds + _SLACK_SECONDS, connect=CONNECT_SECONDS)


def _read_timed(reply: httpx.Response) -> Results:
    return replace(read_results(reply), _seconds=reply.elapsed.total_seconds())


def _read_id(reply: httpx.Response) -> str:
    if reply.status_code == 422:
        read_results(reply).raise_for_errors()
    return str(read_json(reply)["id"])
