"""Calls every route with no key, with the wrong scope, and with another model's key.

A route is closed unless a list here opens it, so a new one cannot be forgotten.
"""

import asyncio
import re
from pprint import pformat
from types import SimpleNamespace

import grpc
import httpx
import pytest
from google.protobuf.message_factory import GetMessageClass

from batchline.codecs.oip.schema import SCHEMA, SERVICE
from inference.protocols.v2.grpc.server import services
from tests.inference.openapi.finding import OPEN, UNSUPPORTED, api_routes
from tests.inference.openapi.rows import make_rows
from tests.support.processes import free_ports

MODEL = "guarded-model"
ROUTES = api_routes()

FOR_PREDICT_KEYS = re.compile(
    r"\w+ /api/v1/(models/\{ref\}/(predict|validate|requests|stream|openapi\.json)|requests/\{id\})"
    r"|\w+ /api/v1/jobs(/\{id\}(/(cancel|retry|output))?)?"
    r"|POST /api/v1/models/\{model\}/feedback(/file)?"
    r"|GET /(metrics|api/v1/(status|pools/\{pool\})|api/docs|api/schema)"
    r"|\w+ /(v1|v2|rerank|tei|predictions|invocations|api/predict)(/.*)?"
    r"|POST /models/\{name\}/invoke"
)
# They name no model, and leave out those that the key may not use.
LISTS = re.compile(
    r"GET /api/v1/(models|pools/\{pool\}|keys|jobs|status|overview|failures|teams|usage)"
    r"|GET /(metrics|v2|v2/models/stats|v1/models)|POST /v2/repository/index"
)
# What belongs to another key is not said to exist.
HIDDEN = re.compile(r".*/(requests|jobs|lookup)/\{\w+\}.*")

_CHAT = [{"role": "user", "content": "a"}]
# Enough for a route that reads its body before it knows the model.
REQUESTS = {
    r"GET /api/(docs|schema)": {"params": {"model": MODEL}},
    r"POST /invocations": {"params": {"model_name": MODEL}, "json": [1]},
    r".*/stream": {"json": {"items": [{"inputs": {}}]}},
    r".*/generate(_stream)?": {"json": {"text_input": "a"}},
    r"POST /v1/completions": {"json": {"model": MODEL, "prompt": "a"}},
    r"POST /v1/chat/completions": {"json": {"model": MODEL, "messages": _CHAT}},
    r"POST /v1/audio/.*": {"data": {"model": MODEL}, "files": {"file": ("a.wav", b"a")}},
    r"POST /v1/(embeddings|responses)": {"json": {"model": MODEL, "input": "a"}},
    r"POST /tei/.*/rerank": {"json": {"query": "a", "texts": ["a"]}},
    r"POST /tei/.*": {"json": {"inputs": "a"}},
    r"POST .*/rerank": {"json": {"model": MODEL, "query": "a", "documents": ["a"]}},
    r"POST /api/v1/models": {"json": {"name": MODEL}},
    r"POST /api/v1/keys": {"json": {"name": "wider", "models": [MODEL]}},
    r"POST /api/v1/jobs": {"data": {"model": MODEL}, "files": {"file": ("a.csv", b"x\n1\n")}},
    r"(POST|PUT|PATCH) .*": {"json": {}},
    r".*": {},
}

GRPC_OPEN = {"ServerLive", "ServerReady", "Check", "Watch"}
GRPC_METHODS = [(s, name) for s, methods in services(asyncio.Event()).items() for name in methods]


@pytest.fixture(scope="module")
def server(stack):
    port, grpc_port = free_ports(2)
    web = stack.start("serve", "--port", port, "--grpc-port", grpc_port)

    def key(name, **fields):
        body = {"name": f"access-{name}", **fields}
        return stack.http.post("/api/v1/keys", json=body, headers=stack.manage_headers).json()[
            "key"
        ]

    (values,) = make_rows(stack, MODEL)
    url = f"http://127.0.0.1:{port}"
    web.wait_until(lambda: stack.status_of("/healthz", url) == 200, "it answers")
    with (
        httpx.Client(base_url=url, trust_env=False, timeout=90) as http,
        grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        stranger = key("stranger", scope="manage", models=["another"], may_trust_code=True)
        yield SimpleNamespace(http=http, channel=channel, values=values, stranger=stranger)
    web.kill()


def send(server, route, key):
    sent = next(sent for rule, sent in REQUESTS.items() if re.fullmatch(rule, str(route)))
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return server.http.request(route.method, route.filled(server.values), headers=headers, **sent)


def routes(*but):
    return [route for route in ROUTES if not any(rule.fullmatch(str(route)) for rule in but)]


def others(server, key, expected, tried):
    """Return the routes that answer with another status than `expected`, with their replies."""
    replies = {str(route): send(server, route, key) for route in tried}
    assert replies
    return {
        n: (r.status_code, r.text[:200]) for n, r in replies.items() if r.status_code != expected
    }


@pytest.mark.parametrize("key", [None, f"bl_{'0' * 12}_{'0' * 48}"], ids=["none", "unknown"])
def test_no_route_answers_without_a_key(server, key):
    assert others(server, key, 401, routes(OPEN)) == {}


def test_open_routes_name_no_model(server):
    for route in set(ROUTES) - set(routes(OPEN)):
        reply = send(server, route, None)
        assert (reply.status_code, MODEL in reply.text) == (200, False), route


def test_a_predict_key_manages_nothing(server, stack):
    assert others(server, stack.key, 403, routes(OPEN, FOR_PREDICT_KEYS)) == {}


def test_another_models_key_reaches_nothing_of_this_one(server):
    offered = [route for route in routes(OPEN) if not UNSUPPORTED.fullmatch(route.path)]
    wrong = {}
    for route in offered:
        reply = send(server, route, server.stranger)
        if LISTS.fullmatch(str(route)):
            right = reply.status_code in (200, 403) and MODEL not in reply.text
        else:
            right = reply.status_code in ((403, 404) if HIDDEN.fullmatch(route.path) else (403,))
        if not right:
            wrong[str(route)] = reply.status_code, reply.text[:200]
    assert not wrong, pformat(wrong)


def test_the_rows_that_were_hidden_are_there_for_their_owner(server, stack):
    hidden = [r for r in ROUTES if r.method == "GET" and HIDDEN.fullmatch(r.path)]
    assert others(server, stack.manage_key, 200, hidden) == {}


def test_the_routes_that_the_schema_leaves_out_do_nothing(server, stack):
    unsupported = [route for route in ROUTES if UNSUPPORTED.fullmatch(route.path)]
    assert others(server, stack.manage_key, 501, unsupported) == {}


def call(server, service, name, key):
    """Return a gRPC call's status and first reply. It names the guarded model if it can."""
    request = b""
    if service == SERVICE:
        method = SCHEMA.pool.FindServiceByName(service).methods_by_name[name]
        fields = method.input_type.fields_by_name
        named = {field: MODEL for field in ("name", "model_name") if field in fields}
        request = GetMessageClass(method.input_type)(**named).SerializeToString()
    metadata = [("authorization", f"Bearer {key}")] if key else []
    method = server.channel.stream_stream(f"/{service}/{name}")
    replies = method(iter([request]), metadata=metadata, timeout=90, wait_for_ready=True)
    try:
        return "OK", next(replies)
    except grpc.RpcError as error:
        return error.code().name, b""
    finally:
        replies.cancel()


@pytest.mark.parametrize(("service", "name"), GRPC_METHODS)
def test_a_grpc_method_needs_a_key_for_its_model(server, service, name):
    assert call(server, service, name, None)[0] == (
        "OK" if name in GRPC_OPEN else "UNAUTHENTICATED"
    )
    status, reply = call(server, service, name, server.stranger)
    if name == "ModelStreamInfer":
        assert b"may not use the model" in reply
    elif name in GRPC_OPEN | {"ServerMetadata", "RepositoryIndex", "ServerReflectionInfo"}:
        assert (status, MODEL.encode() in reply) == ("OK", False)
    else:
        assert status == "PERMISSION_DENIED"
