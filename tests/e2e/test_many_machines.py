"""Processes in separate homes, which share only Redis, PostgreSQL and an S3 bucket."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from tests.support import postgres, seaweed
from tests.support.gated_model import GatedModel, outputs
from tests.support.processes import free_port, wait_until
from tests.support.redis_servers import RedisServers

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.servers,
    pytest.mark.skipif(not postgres.find_initdb(), reason=postgres.MISSING),
    pytest.mark.skipif(not seaweed.find_weed(), reason=seaweed.MISSING),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory, make_module_stack):
    """The shared servers, an operator's machine, two web machines and one worker machine."""
    folder = tmp_path_factory.mktemp("servers")
    with (
        postgres.Postgres() as database,
        seaweed.s3_bucket(folder) as bucket,
        RedisServers(folder) as redis,
    ):
        variables = {
            "BATCHLINE_REDIS_URL": redis.start().url,
            "BATCHLINE_DATABASE_URL": database.url,
            "BATCHLINE_STORAGE_URL": bucket.url,
            "BATCHLINE_SECRET_KEY": "one secret for every machine of this test",
            "BATCHLINE_ALLOW_CODE": 1,
        }
        operator = make_module_stack(start=False, **variables)
        operator.migrate()

        def machine(make=make_module_stack, **more):
            stack = make(start=False, **variables | more)
            stack.use_keys(operator.key, operator.manage_key)
            return stack

        worker, *webs = machine(), machine(), machine()
        worker.start_worker()
        for web in webs:
            web.start_web()
        webs[0].wait_ready()
        yield SimpleNamespace(
            database=database,
            bucket=bucket,
            operator=operator,
            worker=worker,
            webs=webs,
            machine=machine,
        )


def test_an_upload_to_one_machine_is_served_through_all(site, tmp_path):
    first, second = site.webs
    remote = {"BATCHLINE_URL": first.url, "BATCHLINE_API_KEY": first.manage_key}
    site.operator.env, own = site.operator.env | remote, site.operator.env
    try:
        GatedModel(tmp_path).register(site.operator, "uploaded")
    finally:
        site.operator.env = own
    for web in site.webs:
        assert outputs(web.predict("uploaded", {"x": 4})) == {"y": 8, "home": str(site.worker.home)}
        assert not list(web.home.rglob("model.py"))
        assert not list(web.home.glob("*.sqlite3"))

    body = {"items": [{"inputs": {"x": 5}}]}
    accepted = first.http.post("/api/v1/models/uploaded/requests", json=body)
    assert outputs(second.http.get(accepted.headers["Location"], params={"wait": 30}))["y"] == 10


def test_a_change_made_on_one_machine_holds_at_once_on_the_others(site, tmp_path):
    GatedModel(tmp_path / "old").register(site.operator, "moved")
    key = site.operator.cli("key", "create", "brief").stdout.strip()

    def ask(web):
        body, headers = {"items": [{"inputs": {"x": 1}}]}, {"Authorization": f"Bearer {key}"}
        return web.http.post("/api/v1/models/moved/predict", json=body, headers=headers)

    assert [outputs(ask(web))["y"] for web in site.webs] == [2, 2]
    GatedModel(tmp_path / "new", factor=3).register(site.operator, "moved", alias="live")
    assert [outputs(ask(web))["y"] for web in site.webs] == [3, 3]
    site.operator.cli("key", "revoke", "brief")
    assert [ask(web).status_code for web in site.webs] == [401, 401]


def test_an_admin_log_in_holds_on_every_machine(site):
    site.operator.cli(
        *["manage", "createsuperuser", "--noinput", "--username", "root", "--email", "r@x.invalid"],
        env={"DJANGO_SUPERUSER_PASSWORD": "a test's password"},
    )
    first, second = site.webs
    with httpx.Client(trust_env=False, timeout=60) as browser:
        page = browser.get(f"{first.url}/admin/login/")
        token = re.search(r'csrfmiddlewaretoken" value="(\w+)', page.text)[1]
        form = {"username": "root", "password": "a test's password", "csrfmiddlewaretoken": token}
        browser.post(f"{second.url}/admin/login/", data=form)
        assert browser.get(f"{first.url}/admin/").status_code == 200


def test_workers_share_a_version_and_one_finishes_for_a_lost_machine(site, make_stack, tmp_path):
    model = GatedModel(tmp_path)
    doomed, survivor = site.machine(make_stack), site.machine(make_stack)
    doomed.start_worker("pair")
    model.register(site.operator, "shared", pool="pair")
    first, second = site.webs
    with ThreadPoolExecutor(16) as threads:
        held = threads.submit(first.predict, "shared", {"x": model.HELD}, timeout_ms=80_000)
        model.wait_until_held()
        # The first worker is busy, so these need the second to fetch the files.
        survivor.start_worker("pair")
        replies = threads.map(lambda x: site.webs[x % 2].predict("shared", {"x": x}), range(100))
        home = str(survivor.home)
        assert [*map(outputs, replies)] == [{"y": 2 * x, "home": home} for x in range(100)]
        doomed.worker.kill()
        model.open()
        assert outputs(held.result()) == {"y": 2 * model.HELD, "home": home}
    assert second.status_of("/readyz") == 200


def test_a_version_runs_only_on_the_workers_of_its_pool(site, make_stack, tmp_path):
    special, web = site.machine(make_stack), site.webs[0]
    special.start_worker("special")
    model = GatedModel(tmp_path)
    model.register(site.operator, "plain")
    model.register(site.operator, "picky", pool="special")
    for name, machine in (("plain", site.worker), ("picky", special)):
        homes = {outputs(web.predict(name, {"x": x}))["home"] for x in range(20)}
        assert homes == {str(machine.home)}
    assert len(list(special.home.glob("cache/*/model.py"))) == 1

    assert special.worker.terminate() == 0
    assert web.predict("picky", {"x": 1}, timeout_ms=1000).status_code in (503, 504)
    assert outputs(web.predict("plain", {"x": 1}))["y"] == 2


def test_a_corrupted_file_is_never_loaded(site, make_stack, tmp_path):
    machine, web, bucket = site.machine(make_stack), site.webs[0], site.bucket
    machine.start_worker("checked")
    GatedModel(tmp_path).register(site.operator, "checked", pool="checked")
    [cached] = machine.home.glob("cache/*/model.py")
    good = cached.read_bytes()
    # The same size, and still a model that would run.
    bad = good.replace(b"* 2", b"* 7")
    assert bad != good

    machine.worker.terminate()
    cached.write_bytes(bad)
    machine.start_worker("checked")
    assert outputs(answer(web, "checked"))["y"] == 2
    assert cached.read_bytes() == good

    machine.worker.terminate()
    stored = {"Bucket": bucket.name, "Key": f"artifacts/{cached.parent.name}/model.py"}
    assert bucket.client.get_object(**stored)["Body"].read() == good
    bucket.client.put_object(**stored, Body=bad)
    fresh = site.machine(make_stack)
    worker = fresh.start_worker("checked")
    refused = answer(web, "checked")
    assert refused.status_code != 200
    assert "model.py: its digest differs" in worker.log
    assert not list(fresh.home.glob("cache/*/model.py"))

    bucket.client.put_object(**stored, Body=good)
    wait_until(lambda: web.predict("checked", {"x": 1}).status_code == 200, "the repaired file")
    assert outputs(web.predict("checked", {"x": 1}))["y"] == 2


def test_a_file_missing_from_the_bucket_fails_its_version(site, make_stack, tmp_path):
    elsewhere = site.bucket.url.replace("/artifacts", "/elsewhere")
    site.machine(make_stack, BATCHLINE_STORAGE_URL=elsewhere).start_worker("astray")
    with pytest.raises(AssertionError, match=r"model\.py: missing from the artifact store"):
        GatedModel(tmp_path).register(site.operator, "missing", pool="astray")


def test_an_outage_of_the_bucket_is_told_and_fails_no_item(site, make_stack, tmp_path):
    model, web = GatedModel(tmp_path), site.webs[0]
    first = site.machine(make_stack)
    first.start_worker("patient")
    model.register(site.operator, "patient", pool="patient")
    first.worker.terminate()

    unreachable = site.bucket.url.replace(f"%3A{site.bucket.port}", f"%3A{free_port()}")
    cut_off = site.machine(make_stack, BATCHLINE_STORAGE_URL=unreachable, AWS_MAX_ATTEMPTS=1)
    source = [model.source, "--trust-code"]
    told = cut_off.cli("register", "patient", *source, check=False).stderr
    assert "BATCHLINE_STORAGE_URL" in told.splitlines()[-1]
    assert "Traceback" not in told

    worker = cut_off.start_worker("patient")
    body = {"items": [{"inputs": {"x": 5}}]}
    location = web.http.post("/api/v1/models/patient/requests", json=body).headers["Location"]

    def tried_often():
        assert web.http.get(location).json()["status"] == "pending"
        return worker.log.count("could not load") > 4

    worker.wait_until(tried_often, "several tries")
    first.start_worker("patient")
    assert outputs(web.http.get(location, params={"wait": 60}))["y"] == 10


def answer(web, name):
    """The first reply that is not a request to try again."""
    return wait_until(
        lambda: [r for r in [web.predict(name, {"x": 1})] if r.status_code != 503], "a worker"
    )[0]


def test_cached_versions_serve_for_the_stated_time_without_the_database(site, make_stack, tmp_path):
    model = GatedModel(tmp_path)
    model.register(site.operator, "cached")
    model.register(site.operator, "unseen")
    web, hasty = site.webs[0], site.machine(make_stack, BATCHLINE_STALE_SECONDS=8)
    hasty.start_web()
    for each in (web, hasty):
        assert outputs(each.predict("cached", {"x": 1}))["y"] == 2

    site.database.stop()
    try:
        assert outputs(hasty.predict("cached", {"x": 2}))["y"] == 4
        unseen = web.predict("unseen", {"x": 1})
        assert (unseen.status_code, unseen.json()["error"]["code"]) == (503, "unavailable")
        assert "Retry-After" in unseen.headers
        listing = web.http.get("/api/v1/models", headers=web.manage_headers)
        assert listing.status_code == 503
        wait_until(lambda: web.status_of("/readyz") == 503, "/readyz to tell")

        def only_the_hasty_one_refuses():
            assert outputs(web.predict("cached", {"x": 3}))["y"] == 6
            return hasty.predict("cached", {"x": 3}).status_code == 503

        wait_until(only_the_hasty_one_refuses, "BATCHLINE_STALE_SECONDS to pass")
    finally:
        site.database.start()

    assert outputs(answer(hasty, "cached"))["y"] == 2
    assert outputs(answer(web, "unseen"))["y"] == 2
    web.wait_ready()
    # The worker's connections recover too.
    assert model.register(site.operator, "cached") == "cached@2"
