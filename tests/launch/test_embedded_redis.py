import json
import shutil
import stat
import time

import psutil
import pytest

from batchline.core.errors import BatchlineError
from batchline.home import Home
from batchline.launch.embedded_redis import redis_command
from tests.support.processes import free_port

SPY_ON_SYNCS = """
import os, signal
from batchline.home import Home
from batchline.launch.embedded_redis import keep_synced
os.fsync = lambda fd: print(os.fstat(fd).st_ino, flush=True)
keep_synced(Home.from_environment())
signal.pause()
"""


def test_it_is_private_and_keeps_its_data_through_a_kill(make_stack):
    stack = make_stack(start=False)
    server = stack.start_redis()
    assert psutil.Process(server.pid).net_connections("inet") == []
    assert stat.S_IMODE(Home(stack.home).redis_socket.stat().st_mode) == 0o700
    memory = stack.redis_client().info("memory")
    assert memory["maxmemory"] > 0
    assert memory["maxmemory_policy"] == "noeviction"
    stack.redis_client().set("kept", "yes")
    server.kill()
    stack.start_redis()
    assert stack.redis_client().get("kept") == b"yes"


def test_a_write_is_in_the_file_before_it_is_acknowledged(make_stack):
    stack = make_stack(start=False)
    stack.start_redis()
    client = stack.redis_client()
    [file] = stack.home.glob("redis/appendonlydir/*.incr.aof")
    # Long enough to meet one of the syncs that `appendfsync everysec` would hold writes behind.
    until = time.monotonic() + 1.5
    while time.monotonic() < until:
        size = file.stat().st_size
        client.set("key", "value")
        assert file.stat().st_size > size


def test_the_file_is_synced(make_stack):
    stack = make_stack(start=False)
    stack.start_redis()
    [file] = stack.home.glob("redis/appendonlydir/*.incr.aof")
    syncer = stack.start_python(SPY_ON_SYNCS)
    syncer.wait_until(lambda: str(file.stat().st_ino) in syncer.log.split(), "a sync")


@pytest.fixture
def only_on_path(tmp_path, monkeypatch):
    """Leaves no server on this machine but programs that print the given versions."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def install(**versions):
        for name, text in versions.items():
            program = tmp_path / f"{name}-server"
            program.write_text(f"#!/bin/sh\necho '{text} sha=00000000:0 bits=64'\n")
            program.chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("first", "then", "allowed"),
    [
        ("Redis server v=7.0.15", "Redis server v=8.8.0", True),
        ("Redis server v=7.0.15", "Valkey server v=9.1.0", True),
        ("Redis server v=8.8.0", "Valkey server v=9.1.0", False),
        ("Redis server v=8.8.0", "Redis server v=7.0.15", False),
    ],
)
def test_data_goes_only_to_a_server_that_can_read_it(tmp_path, only_on_path, first, then, allowed):
    only_on_path(redis=first)
    redis_command(Home(tmp_path))
    only_on_path(redis=then)
    if allowed:
        redis_command(Home(tmp_path))
        owner = json.loads((tmp_path / "redis/owner.json").read_text())
        assert owner["server"] == then.split()[0].lower()
    else:
        with pytest.raises(BatchlineError, match=r"holds the data of redis 8\.8"):
            redis_command(Home(tmp_path))


def test_the_owner_is_chosen_over_a_server_installed_later(tmp_path, only_on_path):
    only_on_path(redis="Redis server v=8.8.0")
    redis_command(Home(tmp_path))
    only_on_path(valkey="Valkey server v=9.1.0")
    assert redis_command(Home(tmp_path))[0] == str(tmp_path / "redis-server")


def test_an_old_redis_and_no_network_names_the_packages(tmp_path, only_on_path, monkeypatch):
    only_on_path(redis="Redis server v=6.2.14")
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(BatchlineError, match="apt install redis-server"):
        redis_command(Home(tmp_path))


@pytest.mark.heavy
@pytest.mark.servers
def test_up_fetches_valkey_once_for_all_homes(tmp_path, make_stack):
    variables = {"PATH": tmp_path, "XDG_CACHE_HOME": tmp_path / "cache"}
    assert shutil.which("redis-server", path=tmp_path) is None
    for fetches in (True, False):
        stack = make_stack(start=False, **variables)
        up = stack.start_up("--demo")
        assert ("Fetching Valkey" in up.log) == fetches
        assert stack.redis_client().info()["valkey_version"].startswith("9.")
        reply = stack.predict("iris-demo", {"measurements": [5.1, 3.5, 1.4, 0.2]})
        assert reply.json()["results"][0]["outputs"]["label"] == "setosa"
        assert up.terminate() == 0
