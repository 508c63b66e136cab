"""Redis as an operator runs it: with a password, over TLS, and behind Sentinel."""

import shutil
import signal
from urllib.parse import quote

import pytest

from tests.support.gated_model import GatedModel, outputs
from tests.support.processes import wait_until
from tests.support.redis_servers import SERVICE, RedisServers, make_certificate

pytestmark = pytest.mark.heavy
needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
TLS_OR_NOT = [pytest.param(False, id="plain"), pytest.param(True, id="tls", marks=needs_openssl)]


def refusal(stack, url):
    result = stack.cli("serve", "--port", 0, check=False, env={"BATCHLINE_REDIS_URL": url})
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.servers
@pytest.mark.parametrize("tls", TLS_OR_NOT)
def test_up_uses_a_given_redis_and_checks_who_it_is(make_stack, tmp_path, tls):
    with RedisServers(tmp_path, tls) as redis:
        url, password = redis.start().url, quote(redis.password, safe="")
        stack = make_stack(start=False)
        up = stack.start_up(BATCHLINE_REDIS_URL=url)
        GatedModel(tmp_path).register(stack, "double")
        assert outputs(stack.predict("double", {"x": 4}))["y"] == 8
        assert not (stack.home / "redis").exists()

        assert "refused the user or password" in refusal(stack, url.replace(password, "wrong"))
        if tls:
            stranger = quote(str(make_certificate(tmp_path / "stranger")), safe="")
            for other in (url.partition("?")[0], f"{url.partition('=')[0]}={stranger}"):
                assert "certificate verify failed" in refusal(stack, other)
        assert up.terminate() == 0
        assert password not in up.log
        assert redis.password not in up.log


@pytest.mark.parametrize(
    ("tls", "end"),
    [
        pytest.param(
            True, signal.SIGKILL, id="killed-tls", marks=[needs_openssl, pytest.mark.servers]
        ),
        # As when its machine loses power: no connection is closed, and none answers.
        pytest.param(False, signal.SIGSTOP, id="silent"),
    ],
)
def test_every_process_follows_a_failover(make_stack, tmp_path, tls, end):
    with RedisServers(tmp_path, tls) as redis:
        stack = make_stack(BATCHLINE_REDIS_URL=redis.start_with_sentinels())
        model = GatedModel(tmp_path)
        model.register(stack, "double")
        body = {"items": [{"inputs": {"x": model.HELD}}]}
        running = stack.http.post("/api/v1/models/double/requests", json=body)
        model.wait_until_held()
        body = {"items": [{"inputs": {"x": 5}}]}
        queued = stack.http.post("/api/v1/models/double/requests", json=body)
        # Replication is asynchronous: only what the replica has got survives.
        redis.primary.client.pipeline(transaction=False).set("mark", 1).wait(1, 0).execute()

        # The sentinel that the URL names first goes down with the primary's machine.
        redis.sentinels[0].send_signal(end)
        redis.primary.send_signal(end)
        model.open()
        answers_again(stack)
        assert redis.replica.client.info()["role"] == "master"
        for accepted, y in ((running, 2 * model.HELD), (queued, 10)):
            reply = stack.http.get(accepted.headers["Location"], params={"wait": 60})
            assert outputs(reply)["y"] == y
        celery_follows(stack, model)


def test_every_process_follows_a_planned_failover(make_stack, tmp_path):
    """The old primary stays up and turns read-only."""
    with RedisServers(tmp_path) as redis:
        stack = make_stack(BATCHLINE_REDIS_URL=redis.start_with_sentinels())
        model = GatedModel(tmp_path)
        model.register(stack, "double")
        redis.sentinels[0].client.execute_command("SENTINEL", "FAILOVER", SERVICE)
        old = redis.primary.client
        wait_until(lambda: role_of(old) == "slave", "the old primary to step down")
        answers_again(stack)
        celery_follows(stack, model)


def role_of(client):
    # Sentinel cuts every connection of a server whose role it changes.
    client.connection_pool.disconnect()
    return client.info()["role"]


def answers_again(stack):
    def answers():
        reply = stack.predict("double", {"x": 4}, timeout_ms=5000)
        assert reply.status_code in (200, 503, 504), reply.text
        return reply.status_code == 200 and outputs(reply)["y"] == 8

    stack.worker.wait_until(answers, "a prediction")
    stack.wait_ready()


def celery_follows(stack, model):
    """A child that replaces a dead one gets its task only through the broker."""
    for child in stack.worker.children():
        child.kill()
    answers_again(stack)
    assert model.register(stack, "double") == "double@2"
