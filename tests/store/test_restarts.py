"""What a killed Redis leaves in its files and its replica: stored requests, and no live item."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from batchline.home import Home
from batchline.launch.embedded_redis import redis_answers, redis_command
from batchline.store import keys
from batchline.store.connection import connect
from batchline.store.membership import Membership
from batchline.store.scripts import PRESENCE
from tests.store.queues import LANES, WEB, Queues, answered, requests_in, stored, version
from tests.support.processes import Process, wait_until
from tests.support.redis_servers import RedisServers


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def queues_of(server, cleanup):
    """Connect as a web process does, which announces itself first."""
    client = cleanup.enter_context(connect(server.url))
    return cleanup.enter_context(closing(Queues(client, server.url)))


class Restarted:
    """The Redis of `up`, which comes back from its append-only files."""

    def __init__(self, folder, cleanup):
        self._home, self._cleanup = Home(folder), cleanup
        self.first = self._start()

    def _start(self):
        server = Process(redis_command(self._home), self._home.path / "redis.out")
        self._cleanup.callback(server.kill)
        server.wait_until(lambda: redis_answers(self._home), "Redis answers")
        server.url = f"unix://{self._home.redis_socket}"
        return server

    def snapshot(self, client):
        client.bgrewriteaof()
        wait_until(lambda: not client.info()["aof_rewrite_in_progress"], "the rewrite")

    def replace(self, client):
        self.first.kill()
        return self._start()

    def written(self):
        return b"".join(path.read_bytes() for path in self._home.path.glob("redis/*/*.aof"))


class FailedOver:
    """A Redis whose replica takes over. The replica crashes at a command that it cannot replay."""

    def __init__(self, folder, cleanup):
        self._servers = cleanup.enter_context(RedisServers(folder))
        self.first = self._servers.start()

    def snapshot(self, client):
        self._replica = replica = self._servers.start(
            f"replicaof 127.0.0.1 {self.first.port}", "propagation-error-behavior panic"
        )
        wait_until(lambda: replica.client.info()["master_link_status"] == "up", "the replica")

    def replace(self, client):
        client.set("last", 1)
        wait_until(lambda: self._replica.client.exists("last"), "the replica to catch up")
        self.first.kill()
        self._replica.client.replicaof("no", "one")
        return self._replica


def test_items_and_results_of_waiting_callers_never_reach_the_file(tmp_path, cleanup):
    redis = Restarted(tmp_path, cleanup)
    queues = queues_of(redis.first, cleanup)
    consumer = queues.consumer()
    item, result = np.ones(8, np.float32).tobytes(), np.float64(1234.5).tobytes()
    for lane in ("live", "shadow"):
        queues.send("waiting", width=8, lane=lane)
        consumer.settle(answered(consumer.claim(LANES, None), 1234.5))
    assert len(queues.replies()) == 2
    assert not any(part in redis.written() for part in (b"waiting", item, result))

    queues.send("kept", width=8, lane="background", record=stored())
    consumer.settle(answered(consumer.claim(LANES, None), 1234.5))
    assert all(part in redis.written() for part in (b"kept", item, result))


@pytest.mark.parametrize("announced", [True, False], ids=["later", "at once"])
@pytest.mark.parametrize("kind", [Restarted, FailedOver])
def test_snapshot_in_the_middle_of_traffic_leaves_the_queues_whole(
    kind, announced, tmp_path, cleanup
):
    redis = kind(tmp_path, cleanup)
    queues = queues_of(redis.first, cleanup)
    busy, idle = queues.consumer("busy", loaded={"m": 1}), queues.consumer("idle", loaded={})
    idle.claim(LANES, None)
    for id in ("running", "put back", "waiting"):
        queues.send(id)
    queues.send("copy", lane="shadow")
    for id in ("done", "held", "queued"):
        queues.send(id, lane="background", record=stored())
    running = busy.claim(LANES, None)
    idle.claim(LANES, None)
    redis.snapshot(queues.client)

    busy.claim(["live"], answered(running))
    queues.send("new", to=version("other"))
    queues.send("later")
    queues.send("accepted", lane="background", record=stored())
    busy.claim(["background"], answered(busy.claim(["background"], None), 7))
    Membership(queues.client, "idle").leave(died=False)
    if announced:
        PRESENCE.run(queues.client, {"address": WEB, "lease": 60_000})

    queues = queues_of(redis.replace(queues.client), cleanup)
    assert queues.client.info()["unexpected_error_replies"] == 0
    assert not queues.client.hgetall(f"{keys.PREFIX}pool:default:waiting")
    # Killed before the mark was renewed, it has the snapshot's four, as a durable queue would.
    ghosts = 0 if announced else 4
    assert queues.depth() == (3 + ghosts, 4 * (3 + ghosts))
    if announced:
        assert not queues.keys("*:live*") + queues.keys("*:shadow*")

    queues.send("fresh")
    queues.send("fresh too", to=version("other"))
    consumer, served = queues.consumer("busy", loaded={"m": 64, "other": 64}), []
    while (claim := consumer.claim(LANES, None)).entries:
        served += requests_in(claim.entries)
        consumer.settle(answered(claim, 8))
    assert len(served) == len(set(served)) == 5 + ghosts
    assert {"fresh", "fresh too"} <= set(served)
    results = [queues.results(id) for id in ("done", "held", "queued", "accepted")]
    assert results == [[7], [8], [8], [8]]
    assert queues.depth() == (0, 0)


def test_web_process_learns_of_a_restart_that_it_slept_through(tmp_path, cleanup):
    redis = Restarted(tmp_path, cleanup)
    client = queues_of(redis.first, cleanup).client
    presence = {"address": WEB, "lease": 60_000}
    assert PRESENCE.run(client, presence)
    with connect(redis.replace(client).url) as client:
        assert not PRESENCE.run(client, presence)
