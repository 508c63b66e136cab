"""Redis as a provider sets it up: a user with few rights, and idle connections closed."""

import re
import time
from pathlib import Path

import pytest

from tests.support.probe import Probe, background, finished, results
from tests.support.redis_servers import RedisServers

GUIDE = Path(__file__).parents[2] / "docs/howto/many-machines.md"


def url_of(server, rights):
    server.client.execute_command("ACL", "SETUSER", "app", "on", ">pw", *rights.split())
    return f"redis://app:pw@127.0.0.1:{server.port}/0"


@pytest.fixture(scope="module")
def site(make_module_stack, tmp_path_factory):
    with RedisServers(tmp_path_factory.mktemp("redis")) as servers:
        server = servers.start("timeout 1")
        [rights] = re.findall(r"ACL SETUSER batchline on >PASSWORD (.*)", GUIDE.read_text())
        url = url_of(server, f"{rights} -info")
        stack = make_module_stack(BATCHLINE_REDIS_URL=url, BATCHLINE_ALLOW_CODE=1)
        stack.server, stack.probe = server, Probe(stack, "double")
        yield stack


def stay_quiet():
    """Redis counts idle time in whole seconds, so `timeout 1` takes up to two."""
    time.sleep(2.3)


def test_the_documented_rights_are_enough_even_without_info(site):
    assert results(site.probe.predict(4)) == [8]
    assert finished(site, site.probe.submit(5)) == [10]
    assert site.http.get("/api/v1/status").json()["problems"] == []
    assert site.status_of("/metrics") == 200
    assert {entry["object"] for entry in site.server.client.acl_log()} == {"info"}


def test_a_call_after_a_quiet_spell_is_answered(site):
    assert results(site.probe.predict(4)) == [8]
    stay_quiet()
    assert results(site.probe.predict(5)) == [10]


def test_a_batch_that_outlasts_the_idle_timeout_is_delivered(site):
    held = site.probe.hold()
    waiting = background(site.probe.predict, 6)
    stay_quiet()
    site.probe.release()
    assert results(waiting.result()) == [12]
    assert finished(site, held) == [32]
    assert "Redis" not in site.worker.log


def test_a_user_who_may_run_no_script_is_told_the_rights(site, tmp_path):
    with RedisServers(tmp_path) as servers:
        url = url_of(servers.start(), "~* +@all -@scripting")
        result = site.cli(
            "serve", "--port", 0, check=False, env={"BATCHLINE_REDIS_URL": url}, timeout=60
        )
    assert "its user needs `~bl1:* +@all" in result.stderr
