"""Keys on the inference routes."""

import socket

import httpx
import pytest

from tests.support.probe import results

KEYED = [
    ("POST", "/api/v1/models/probe/predict"),
    ("POST", "/api/v1/models/probe/validate"),
    ("POST", "/api/v1/models/probe/requests"),
    ("GET", "/api/v1/requests/1"),
    ("DELETE", "/api/v1/requests/1"),
    ("GET", "/api/v1/status"),
    ("GET", "/metrics"),
]


def new_key(stack, *arguments):
    return {"Authorization": f"Bearer {stack.cli('key', 'create', *arguments).stdout.strip()}"}


@pytest.mark.parametrize(("method", "path"), KEYED)
@pytest.mark.parametrize("header", [None, "Bearer bl_wrong", "Basic YTpi"])
def test_a_route_needs_a_key(stack, method, path, header):
    headers = {"Authorization": header} if header else {}
    response = httpx.request(method, stack.url + path, headers=headers, trust_env=False)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "unauthenticated")
    assert response.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/v1/models/probe/predict", 401),
        ("/api/v1/models/probe/versions", 401),
        ("/admin/login/", 413),
    ],
)
def test_a_stranger_is_refused_before_the_body_is_sent(stack, path, status):
    with socket.create_connection(("127.0.0.1", httpx.URL(stack.url).port), 30) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_a_key_for_one_model_sees_no_other(stack, probe):
    limited = new_key(stack, "limited", "--model", "something-else")
    assert results(probe.predict(3)) == [6]
    for route in ("predict", "validate", "requests"):
        assert probe.post(route, 3, headers=limited).status_code == 403
    assert stack.http.post("/api/v1/models/absent/predict", headers=limited).status_code == 403
    for path in ("/metrics", "/api/v1/status"):
        assert "probe" in stack.http.get(path).text
        assert "probe" not in stack.http.get(path, headers=limited).text


@pytest.mark.parametrize(("route", "value"), [("predict", 3), ("predict", "a"), ("validate", 3)])
def test_a_revoked_key_fails_at_once(stack, probe, route, value):
    key = new_key(stack, "short-lived")
    assert probe.predict(3, headers=key).status_code == 200
    stack.cli("key", "revoke", "short-lived")
    assert probe.post(route, value, headers=key).status_code == 401


def test_a_key_over_its_rate_is_told_when_to_retry(stack, probe):
    key = new_key(stack, "slow", "--rate", "1")
    responses = [probe.predict(3, headers=key) for _ in range(8)]
    refused = [response for response in responses if response.status_code == 429]
    assert responses[0].status_code == 200
    assert refused[0].headers["Retry-After"] == "1"
    assert len(probe.seen) == 8 - len(refused)
    assert probe.predict(3).status_code == 200


@pytest.mark.parametrize("ref", ["absent", "probe@9", "probe@beta", "Probe", "probe@", "a%00"])
def test_an_unknown_reference_is_not_found(stack, probe, ref):
    response = stack.predict(ref, {"x": 1})
    assert (response.status_code, response.json()["error"]["code"]) == (404, "not_found")
