"""What a web process and a worker do when they are replaced. benchmarks/rolling does it all."""

import http.client
import json
import signal
from contextlib import closing

import pytest

from tests.support.probe import Probe, finished, results
from tests.support.processes import free_port, wait_until

LOAD = """
while os.path.exists(self.folder + "/slow"):
    time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def site(make_module_stack):
    return make_module_stack()


@pytest.fixture(scope="module")
def probe(site):
    return Probe(site, "probe", load=LOAD)


def test_a_new_worker_is_ready_once_it_has_loaded_what_its_pool_serves(site, probe):
    old, loads, port = site.worker, len(probe.loads), free_port()
    url = f"http://127.0.0.1:{port}"
    (probe.folder / "slow").touch()
    site.worker = new = site.start("worker", "--device", "cpu", "--health-port", port)

    def own_report():
        workers = site.http.get("/api/v1/status").json()["workers"]
        return next((w for w in workers if w["pid"] == new.pid and w["takes_work"]), None)

    new.wait_until(lambda: len(probe.loads) > loads and own_report(), "it loads, with no call")
    assert not own_report()["ready"]
    assert (site.status_of("/healthz", url), site.status_of("/readyz", url)) == (200, 503)
    (probe.folder / "slow").unlink()
    new.wait_until(lambda: site.status_of("/readyz", url) == 200, "it is ready")
    assert own_report()["loaded"] == [probe.ref]
    assert old.terminate() == 0
    assert results(probe.predict(3)) == [6]
    assert len(probe.loads) == loads + 1


def test_a_stopping_web_process_answers_on_the_connections_that_it_has(site, probe):
    web, body = site.web, json.dumps({"items": [{"inputs": {"x": 3}}]})

    def call(connection):
        headers = {"Authorization": f"Bearer {site.key}"}
        connection.request("POST", "/api/v1/models/probe/predict", body.encode(), headers)
        reply = connection.getresponse()
        assert json.load(reply)["results"][0]["outputs"] == {"y": 6}
        return reply.getheader("Connection")

    used, unused, idle = (http.client.HTTPConnection("127.0.0.1", web.port) for _ in range(3))
    with closing(used), closing(unused), closing(idle):
        assert (call(used), call(idle)) == (None, None)
        unused.connect()
        web.send_signal(signal.SIGTERM)
        wait_until(lambda: site.status_of("/healthz") is None, "the port to close", interval=0.01)
        assert (call(used), call(unused)) == ("close", "close")
        assert web.wait(timeout=30) == 0
    site.start_web()


def test_a_worker_hands_back_an_entry_of_a_later_format_and_says_what_to_do(site, probe):
    held = probe.hold()
    probe.submit(3)
    client = site.redis_client()
    (stream,) = client.keys("*:queue:*:background")
    ((entry_id, fields),) = client.xrevrange(stream, count=1)
    ((name, body),) = fields.items()
    # The same entry, as a later release's web process would have written it.
    later_id = client.xadd(stream, {name: body[:1] + b"\x02" + body[2:]})
    client.hset(stream + b":entries", later_id, client.hget(stream + b":entries", entry_id))
    probe.release()
    assert site.worker.wait() == 1
    assert "has format 2" in site.worker.log.splitlines()[-1]
    assert later_id in client.lrange(stream + b":returned", 0, -1)
    assert "suspect" not in json.loads(client.hget(stream + b":entries", later_id))
    assert finished(site, held) == [32]
