"""Pools with a Redis of their own, on servers that are killed, frozen and brought back."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import batchline
from batchline.store import keys
from batchline.store.connection import connect
from batchline.store.membership import survey
from tests.inference.pipelines.graphs import manifest, step
from tests.support import generation
from tests.support.models import scale_onnx, write_files
from tests.support.probe import background
from tests.support.processes import wait_until
from tests.support.receiver import Receiver
from tests.support.redis_servers import DurableRedis, RedisServers

LOG = {"percent": 100, "keep_days": 1}
slow = pytest.mark.heavy


@pytest.fixture(scope="module")
def site(make_module_stack, tmp_path_factory):
    """`plain` doubles in the main Redis, and `fast` triples in that of the pool `gpu`.

    The pools `idle`, in the main Redis, and `spare`, in a third, have no worker.
    """
    folder = tmp_path_factory.mktemp("pools")
    with (
        closing(DurableRedis(folder / "main")) as main,
        closing(DurableRedis(folder / "gpu")) as gpu,
        closing(DurableRedis(folder / "spare")) as spare,
        Receiver() as receiver,
    ):
        stack = make_module_stack(
            start=False,
            BATCHLINE_REDIS_URL=main.url,
            BATCHLINE_POOL_REDIS_URLS=f"gpu={gpu.url},spare={spare.url}",
            BATCHLINE_CALLBACK_URLS=receiver.url,
            BATCHLINE_ALLOW_CODE=1,
        )
        stack.migrate()
        stack.start_worker()
        stack.start_worker("gpu")
        stack.start_web()
        site = Site(stack=stack, main=main, gpu=gpu, spare=spare, receiver=receiver)
        site.add("plain", 2, "default")
        site.add("fast", 3, "gpu")
        yield site


class Site(SimpleNamespace):
    def add(self, name, factor, pool, **config):
        source = scale_onnx(self.stack.folder / f"{name}-{factor}", factor)
        return self.stack.register(name, source, {"pool": pool, **config})

    def manage(self, method, path, **body):
        options = {"json": body or None, "headers": self.stack.manage_headers}
        response = self.stack.http.request(method, f"/api/v1/{path}", **options)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def key(self, name, **fields):
        token = self.manage("POST", "keys", name=name, **fields)["key"]
        return {"Authorization": f"Bearer {token}"}

    def unalias(self, name):
        """Return its version, which may now move to a pool that has no worker."""
        self.manage("DELETE", f"models/{name}/aliases/live")
        return f"{name}@1"

    def move(self, ref, pool):
        self.manage("PATCH", f"models/{ref.replace('@', '/versions/')}", config={"pool": pool})

    def post(self, ref, route="predict", values=(1,), headers=None, **fields):
        body = {"items": [{"inputs": {"x": x}} for x in values], **fields}
        return self.stack.http.post(f"/api/v1/models/{ref}/{route}", json=body, headers=headers)

    def submit(self, ref, *values, **options):
        response = self.post(ref, "requests", values, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def poll(self, id, wait=60):
        return self.stack.http.get(f"/api/v1/requests/{id}", params={"wait": wait})

    def job(self, ref, rows):
        file = {"file": ("rows.csv", "x\n" + "".join(f"{x}\n" for x in range(rows)))}
        form = {"model": ref, "format": "csv"}
        response = self.stack.http.post("/api/v1/jobs", data=form, files=file)
        assert response.is_success, response.text
        return f"/api/v1/jobs/{response.json()['id']}"

    def job_output(self, path):
        wait_until(lambda: self.stack.http.get(path).json()["status"] == "done", "the job")
        lines = self.stack.http.get(f"{path}/output").text.replace('"', "").splitlines()
        column = lines[0].split(",").index("y")
        return [float(line.split(",")[column]) for line in lines[1:]]

    def logged(self, name):
        with batchline.Client(self.stack.url, self.stack.manage_key) as client:
            return sum(each["rows"] for each in client.log_status(name))

    def metrics(self):
        return self.stack.http.get("/metrics", headers=self.stack.manage_headers).text

    @contextmanager
    def killed(self, server):
        server.close()
        try:
            yield
        finally:
            server.start()

    @contextmanager
    def frozen(self, server):
        server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            server.process.send_signal(signal.SIGCONT)

    def wait_well(self):
        wait_until(lambda: all(self.post(ref).status_code == 200 for ref in ("plain", "fast")))


def ys(response):
    assert response.status_code == 200, response.text
    return [result["outputs"]["y"] for result in response.json()["results"]]


def holds(server, id):
    with connect(server.url) as client:
        return bool(client.exists(keys.request(id)))


def queued(server, ref):
    with connect(server.url) as client:
        return sum(q.items for q in survey(client)[1] if q.version == ref)


def test_a_pools_work_stays_in_its_redis_and_is_reported_with_the_rest(site):
    site.add("noted", 5, "gpu", log=LOG)
    assert ys(site.post("noted")) == [5]
    id = site.submit("noted", 1, 2, callback_url=site.receiver.url)
    assert ys(site.poll(id)) == [5, 10]
    assert (holds(site.gpu, id), holds(site.main, id)) == (True, False)
    assert site.receiver.wait(1)[0].json()["data"]["id"] == id
    with connect(site.gpu.url) as client:
        assert client.keys(f"{keys.CELERY_PREFIX}*")
    assert site.poll("0" * 32).status_code == 404
    assert site.manage("GET", f"lookup/{id}")["status"] == "done"

    counted = 'batchline_items_total{model="noted",outcome="ok",version="1"} 3.0'
    wait_until(lambda: counted in site.metrics(), site.metrics)
    assert 'batchline_workers{pool="gpu"} 1.0' in site.metrics()
    wait_until(lambda: site.logged("noted") == 3, "the prediction log")


def test_a_pipeline_and_its_job_cross_pools(site):
    second = step("fast", "plain", tensorMap={"plain.outputs.y": "x"})
    source = write_files(
        site.stack.folder / "p", {"p.yaml": manifest([step("plain"), second], "fast")}
    )
    site.stack.register("p", source / "p.yaml")
    job = site.job("p", 50)
    assert ys(site.post("p", values=[1, 2])) == ys(site.poll(site.submit("p", 1, 2))) == [6, 12]
    assert site.job_output(job) == [6 * x for x in range(50)]


def test_a_key_has_one_rate_for_all_pools(site):
    # Each Redis keeps the allowance of some keys.
    for number in range(4):
        headers, began = site.key(f"limited-{number}", rate=2), time.monotonic()
        statuses = [site.post(ref, headers=headers).status_code for ref in ["plain", "fast"] * 3]
        assert set(statuses) <= {200, 429}
        assert 2 <= statuses.count(200) <= 2 + 2 * (time.monotonic() - began)


@pytest.mark.parametrize(("old", "new"), [("idle", "gpu"), ("spare", "default")])
def test_moving_a_version_to_another_redis_loses_nothing(site, old, new):
    model, server = f"from-{old}", site.main if old == "idle" else site.spare
    site.add(model, 7, new)
    name = site.unalias(model)
    site.move(name, old)
    once = {"Idempotency-Key": name}
    first, cancelled = site.submit(name, 1, 2, headers=once), site.submit(name, 3)
    waiting, job = background(site.post, name, values=[4]), site.job(name, 20)
    wait_until(lambda: queued(server, name) == 24, "all to be queued")
    site.stack.http.delete(f"/api/v1/requests/{cancelled}")

    site.move(name, new)
    assert site.submit(name, 1, 2, headers=once) == first
    assert (ys(site.poll(first)), ys(waiting.result())) == ([7, 14], [28])
    assert site.poll(cancelled).json()["results"][0]["error"]["code"] == "cancelled"
    assert site.job_output(job) == [7 * x for x in range(20)]
    counted = f'batchline_items_total{{model="{model}",outcome="ok",version="1"}} 23.0'
    wait_until(lambda: counted in site.metrics(), site.metrics)
    assert cancelled in str(site.manage("GET", "failures"))


def test_a_forwarded_request_is_cancelled_apart_from_those_in_its_entry(site):
    site.add("sharing", 7, "gpu")
    name = site.unalias("sharing")
    site.move(name, "idle")
    ids = []

    def shared():
        with ThreadPoolExecutor(8) as threads, connect(site.main.url) as client:
            ids.extend(threads.map(partial(site.submit, name), range(len(ids), len(ids) + 8)))
            entries = [client.hget(keys.request(id), "entries") for id in ids]
        return [id for id, entry in zip(ids, entries, strict=True) if entries.count(entry) > 1]

    cancelled = wait_until(shared, "requests that share an entry")[0]
    site.move(name, "spare")
    wait_until(lambda: queued(site.spare, name) == len(ids), "all to be forwarded")
    site.stack.http.delete(f"/api/v1/requests/{cancelled}")

    def awaited():
        with connect(site.spare.url) as client:
            states = [client.hvals(key) for key in client.keys(keys.entries("*"))]
        return sum(json.loads(state)["requests"] for each in states for state in each)

    wait_until(lambda: awaited() == len(ids) - 1, "its item to be given up")
    site.move(name, "gpu")
    assert all(ys(site.poll(id)) == [7 * x] for x, id in enumerate(ids) if id != cancelled)


@pytest.mark.parametrize(
    ("fault", "down"),
    [
        ("killed", "gpu"),
        pytest.param("killed", "main", marks=slow),
        pytest.param("frozen", "gpu", marks=slow),
        pytest.param("frozen", "main", marks=slow),
    ],
)
def test_a_redis_that_is_down_stops_only_its_pools_and_misses_no_change(site, fault, down):
    (lost, factor), (kept, other) = [("fast", 3), ("plain", 2)][:: 1 if down == "gpu" else -1]
    revoked, slowed = site.key(f"revoked-{fault}-{down}"), site.key(f"slowed-{fault}-{down}")
    name = f"{fault}-{down}"
    site.add(name, 10, "gpu" if down == "gpu" else "default")
    site.add(name, 20, "default" if down == "gpu" else "gpu")
    for ref, headers in ((lost, revoked), (kept, revoked), (lost, slowed), (name, None)):
        assert ys(site.post(ref, headers=headers))
    ids = site.submit(lost, 1), site.submit(kept, 1)
    assert [ys(site.poll(id)) for id in ids] == [[factor], [other]]

    with getattr(site, fault)(getattr(site, down)):
        refused, unread = background(site.post, lost), background(site.poll, ids[0])
        site.manage("DELETE", f"keys/revoked-{name}")
        site.manage("PATCH", f"keys/slowed-{name}", rate=1)
        assert site.post(kept, headers=revoked).status_code == 401
        assert ys(site.post(kept)) == ys(site.poll(ids[1])) == [other]
        assert ys(site.poll(site.submit(kept, 2, headers={"Idempotency-Key": name}))) == [2 * other]
        site.manage("PUT", f"models/{name}/aliases/live", version=2)
        assert ys(site.post(name)) == [20]
        assert site.stack.status_of("/readyz") == 200
        told = "the pool gpu: Redis cannot" if down == "gpu" else "Redis cannot be reached; start `"
        assert any(each.startswith(told) for each in site.manage("GET", "status")["problems"])
        assert (refused.result().status_code, unread.result().status_code) == (503, 503)

    assert site.post(lost, headers=revoked).status_code == 401
    site.wait_well()
    assert site.post(lost, headers=revoked).status_code == 401
    wait_until(lambda: site.post(lost, headers=slowed).status_code == 429, "the new rate")
    assert ys(site.poll(ids[0])) == [factor]


@slow
def test_a_brief_freeze_lets_no_revoked_key_through(site):
    headers = site.key("brief")
    assert ys(site.post("fast", headers=headers)) == [3]
    with site.frozen(site.gpu):
        site.manage("DELETE", "keys/brief")
        during = background(site.post, "fast", headers=headers)
    assert during.result().status_code == site.post("fast", headers=headers).status_code == 401


@slow
def test_a_version_that_moves_while_its_redis_is_down_is_forwarded_later(site):
    site.add("stranded", 7, "gpu", log=LOG)
    ref = site.unalias("stranded")
    site.move(ref, "spare")
    id = site.submit(ref, 1)
    with site.killed(site.spare):
        site.move(ref, "gpu")
        assert ys(site.post(ref)) == [7]
        # A web process starts all the same.
        site.stack.web.terminate()
        site.stack.start_web()
        assert site.poll(id).status_code == 503
    wait_until(lambda: site.poll(id, 1).json().get("status") == "done", "the request")
    assert ys(site.poll(id)) == [7]
    wait_until(lambda: site.logged("stranded") == 2, "the prediction log")


@slow
def test_a_version_moves_to_and_fro_under_load(site):
    site.add("restless", 7, "gpu")
    ref = site.unalias("restless")
    until = time.monotonic() + 4

    def call(x):
        while time.monotonic() < until:
            reply = site.poll(site.submit(ref, x)) if x % 2 else site.post(ref, values=[x])
            assert ys(reply) == [7 * x]

    with ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(call, x) for x in range(8)]
        while time.monotonic() < until:
            for pool in ("spare", "default", "idle", "gpu"):
                site.move(ref, pool)
                time.sleep(0.2)
        for each in calls:
            each.result()


@slow
def test_a_stream_follows_its_version_and_a_shadow_crosses_pools(site):
    generation.register_letters(site.stack, "letters", pool="gpu")
    ref = site.unalias("letters")

    def stream():
        with generation.streaming(site.stack, ref, "ab", max_new_tokens=5) as events:
            return generation.text_of(events)

    assert stream() == "ababa"
    site.move(ref, "spare")
    waiting = background(stream)
    wait_until(lambda: queued(site.spare, ref), "the stream to be queued")
    site.move(ref, "default")
    assert waiting.result() == "ababa"

    site.add("shadowed", 2, "default")
    site.add("shadowed", 4, "gpu")
    site.stack.cli("shadow", "set", "shadowed", "live", 2, "--percent", 100)
    ran = 'batchline_batch_size_count{model="shadowed",version="2"}'
    wait_until(lambda: ys(site.post("shadowed")) == [2] and ran in site.metrics(), site.metrics)


@slow
@pytest.mark.servers
def test_what_was_stored_before_the_setting_is_kept_and_run(make_stack, tmp_path):
    site = Site(stack=make_stack())
    site.add("old", 3, "default")
    done = site.submit("old", 1)
    assert ys(site.poll(done)) == [3]
    site.stack.worker.terminate()
    once = {"Idempotency-Key": "once"}
    waiting = [site.submit("old", 2, headers=once), *(site.submit("old", x) for x in range(300))]
    site.stack.web.terminate()

    with RedisServers(tmp_path, tls=True) as servers:
        own = servers.start()
        site.stack.env["BATCHLINE_POOL_REDIS_URLS"] = f"default={own.url}"
        site.stack.start_web()
        # A web process that dies while it forwards leaves the requests to another.
        wait_until(lambda: queued(own, "old@1"), "the items to be forwarded")
        site.stack.web.kill()
        site.stack.start_web()
        site.stack.start_worker()
        assert site.submit("old", 2, headers=once) == waiting[0]
        assert [ys(site.poll(id))[0] for id in [done, *waiting]] == [3, 6, *range(0, 900, 3)]
        assert holds(own, site.submit("old", 1))


@slow
@pytest.mark.parametrize(
    ("urls", "told"),
    [
        ("gpu={gpu},other={gpu}?db=0", "gpu and other name the same Redis"),
        ("gpu=redis://:secret@localhost:port", "has a wrong port or option"),
    ],
)
def test_a_wrong_url_stops_a_web_process_with_the_reason(site, urls, told):
    variables = {"BATCHLINE_POOL_REDIS_URLS": urls.format(gpu=site.gpu.url)}
    error = site.stack.cli("serve", "--port", 0, check=False, env=variables, timeout=60).stderr
    assert "BATCHLINE_POOL_REDIS_URLS" in error
    assert told in error
    assert "secret" not in error
