"""The chart's autoscalers take real pools from zero workers and back."""

from contextlib import closing

import pytest

from batchline.store.membership import list_workers
from tests.deploy.files import find, render
from tests.deploy.keda import Scaler, variables
from tests.inference.pipelines.graphs import manifest, step
from tests.inference.pipelines.served import manage, ready, upload
from tests.support.models import scale_onnx
from tests.support.probe import Probe, finished, results
from tests.support.processes import wait_until

pytestmark = pytest.mark.heavy

QUICK = {"backlogSeconds": 20, "maxReplicas": 2, "scaleUpSeconds": 0, "cooldownSeconds": 1}
SLOW_UNTIL_RELEASED = "0 if os.path.exists(self.folder + '/released') else 0.5"
VALUES = {
    "keda": {"pollingSeconds": 1},
    "worker": QUICK,
    "pools": {"default": {"minReplicas": 0}, "gpu": {}},
}


@pytest.fixture(scope="module")
def site(make_module_stack):
    """The web tier alone, with the chart's settings and the autoscaler's key."""
    objects = render(VALUES)
    settings = variables(find(objects, "Deployment", "batchline-web"))
    site = make_module_stack(start=False, BATCHLINE_ALLOW_CODE=1, **settings)
    site.start_redis()
    site.migrate()
    site.start_web()
    create = "from batchline.cli import main; main('key create autoscaler --model none'.split())"
    secrets = {"batchline-metrics": {"key": site.python(create).strip()}}
    site.scaler = lambda pool: closing(Scaler(site, objects, pool, secrets))
    return site


def pool(site, name="default"):
    return site.http.get(f"/api/v1/pools/{name}").json()


@pytest.mark.servers
def test_a_new_version_wakes_a_pool_and_a_job_grows_it_until_it_is_done(site):
    assert (pool(site)["state"], site.status_of("/readyz")) == ("asleep", 200)
    paths = ("GPU", "gpu?recent=-1", "gpu?recent=3601", "unheard-of")
    assert [site.status_of(f"/api/v1/pools/{path}") for path in paths] == [400, 400, 400, 200]
    with site.scaler("default") as scaler:
        probe = Probe(site, "slow", seconds=SLOW_UNTIL_RELEASED, max_items=1)
        assert max(scaler.sizes) == 1
        rows = "x\n" + "3\n" * 200
        sent = {"data": {"model": "slow"}, "files": {"file": ("rows.csv", rows)}}
        job = f"/api/v1/jobs/{site.http.post('/api/v1/jobs', **sent).json()['id']}"
        wait_until(lambda: pool(site)["workers"] == 2, "a second worker")
        # What is queued would not have asked for it.
        assert probe.queued() * 0.5 < QUICK["backlogSeconds"]
        probe.release()
        wait_until(lambda: site.http.get(job).json()["status"] == "done", "the job")
        scaler.wait_asleep()
    assert (site.http.get(job).json()["errors"], len(probe.seen)) == (0, 200)
    assert list_workers(site.redis_client()) == []
    assert site.http.get("/api/v1/status").json()["problems"] == []


def test_requests_callers_moves_and_pipelines_each_wake_a_pool(site):
    file = scale_onnx(site.folder / "double").read_bytes()
    with site.scaler("gpu") as gpu:
        for _ in range(2):
            ready(site, upload(site, "double", "model.onnx", file, {"pool": "gpu"}))
        gpu.wait_asleep()

    body = {"items": [{"inputs": {"x": 2}}]}
    location = site.http.post("/api/v1/models/double/requests", json=body).headers["Location"]
    assert results(site.http.get(location, params={"wait": 1})) == ["pending"]
    assert (pool(site, "gpu")["state"], site.status_of("/v2/models/double/ready")) == (
        "waking",
        200,
    )

    with site.scaler("gpu") as gpu, site.scaler("default") as default:
        assert finished(site, location) == [4]
        gpu.wait_asleep()

        assert results(site.predict("double", {"x": 3}, timeout_ms=80_000)) == [6]
        gpu.wait_asleep()

        # This caller has gone before any poll.
        assert results(site.predict("double", {"x": 3}, timeout_ms=1)) == ["deadline_exceeded"]
        wait_until(lambda: 1 in gpu.sizes, "a worker")
        gpu.wait_asleep()

        assert manage(site, "PUT", "models/double/aliases/live", version=2).is_success
        gpu.wait_asleep()
        assert default.sizes == [0]

        text = manifest([step("double")], "double")
        examples = {"examples": [{"inputs": {"x": 1}, "outputs": {"y": 2}}]}
        ready(site, upload(site, "chain", "pipeline.yaml", text, examples))
        assert (default.sizes[:2], gpu.sizes[:2]) == ([0, 1], [0, 1])
