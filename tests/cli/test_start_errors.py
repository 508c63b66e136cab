"""What stops `up`, `serve` or `worker` from starting is one line that says what to do."""

import socket
import sys

import pytest
from click.testing import CliRunner

from batchline.cli import main
from batchline.home import Home
from batchline.launch.embedded_redis import redis_answers
from tests.support.processes import free_port


def error_of(stack, *arguments, **env):
    result = stack.cli(*arguments, check=False, env=env)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


@pytest.fixture
def empty(make_stack):
    return make_stack(start=False)


@pytest.mark.parametrize(
    "command", [["up", "--port"], ["serve", "--port"], ["up", "--port", 0, "--grpc-port"]]
)
def test_a_busy_port_is_named(empty, command):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        line = error_of(empty, *command, port)
    assert f"port {port} is in use" in line
    assert line.endswith(command[-1])


def test_a_second_up_is_refused_and_the_first_keeps_its_settings(stack):
    assert f"already runs from {stack.home}" in error_of(stack, "up", "--port", 0)
    assert Home(stack.home).shared_settings()["BATCHLINE_ALLOW_CODE"] == "1"
    assert stack.status_of("/readyz") == 200


def test_a_bad_setting_is_named(empty):
    line = error_of(empty, "up", "--port", 0, BATCHLINE_MAX_ITEMS="many")
    assert "BATCHLINE_MAX_ITEMS: expected a whole number" in line


def test_a_bad_pool_name_is_refused(empty):
    assert "not a valid pool name" in error_of(empty, "worker", "--pool", "Big GPUs")


def test_commands_ask_for_migration_and_then_for_redis(empty):
    assert "batchline manage migrate" in error_of(empty, "serve", "--port", 0)
    assert "batchline manage migrate" in error_of(empty, "key", "create", "shop")
    empty.cli("manage", "migrate", "--verbosity", 0)
    assert "set BATCHLINE_REDIS_URL" in error_of(empty, "worker", "--device", "cpu")


@pytest.mark.parametrize(
    ("password", "told"), [("hunter2", "cannot reach Redis"), ("hunter2/x", "has a wrong port")]
)
def test_up_names_a_redis_that_it_cannot_use_and_hides_its_password(empty, password, told):
    url = f"redis://:{password}@127.0.0.1:{free_port()}"
    line = error_of(empty, "up", "--port", 0, BATCHLINE_REDIS_URL=url)
    assert f"BATCHLINE_REDIS_URL: {told}" in line
    assert "hunter2" not in line


def test_up_names_a_database_that_is_down_and_stops_its_redis(empty):
    url = f"postgres://me:hunter2@127.0.0.1:{free_port()}/models"
    line = error_of(empty, "up", "--port", 0, BATCHLINE_DATABASE_URL=url)
    assert "cannot use the database models" in line
    assert "hunter2" not in line
    assert not redis_answers(Home(empty.home))


def test_up_points_to_the_log_of_a_redis_that_cannot_read_its_data(empty):
    (empty.home / "redis/appendonlydir").mkdir(parents=True)
    (empty.home / "redis/appendonlydir/appendonly.aof.manifest").write_text("damaged\n")
    log = empty.home / "redis.log"
    assert error_of(empty, "up", "--port", 0).endswith(f"Redis could not start; see {log}")
    assert "manifest" in log.read_text()


def test_grpc_without_its_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    result = CliRunner().invoke(main, ["serve", "--port", "0", "--grpc-port", "50051"])
    assert result.exit_code == 1
    assert 'pip install ".[grpc]"' in result.stderr
