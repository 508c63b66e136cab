from collections import Counter
from contextlib import ExitStack

import pytest
from django.conf import settings

from batchline.core.system.machine import usable_cores
from batchline.core.system.startup import importing
from batchline.launch.embedded_redis import redis_answers, redis_command
from batchline.store.connection import connect
from tests.support.postgres import fresh_database
from tests.support.processes import Process
from tests.support.stack import Stack


def pytest_xdist_auto_num_workers(config):
    """Many tests wait on other processes, so there is room for more than one a core.

    Tests that are named run in this process, where they start sooner and can be debugged.
    """
    named = config.args_source == config.ArgsSource.ARGS
    return 0 if named else min(usable_cores() + 1, 8)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Group the tests for xdist, and put first the groups that start installations.

    Those are long and often wait. The others keep every core busy to the end.
    """
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    yield
    if hasattr(config, "workerinput"):
        stacks = {"stack", "make_stack", "make_module_stack"}
        served = Counter(_group(item) for item in items if stacks & set(item.fixturenames))
        sizes = Counter(map(_group, items))
        items.sort(key=lambda item: (-served[group := _group(item)], -sizes[group], group))


def _group(item):
    """The tests of a folder share their models, so one process runs them; in e2e/, a file's."""
    folder, _, file = item.nodeid.partition("::")[0].rpartition("/")
    return file if folder == "tests/e2e" else folder


@pytest.fixture(scope="session")
def redis_url():
    """A real Redis, at the address in this process's settings."""
    home = settings.BATCHLINE_HOME
    server = Process(redis_command(home), home.path / "redis.out")
    server.wait_until(lambda: redis_answers(home), "Redis answers")
    yield settings.BATCHLINE_REDIS_URL
    server.kill()


@pytest.fixture
def redis_client(redis_url):
    """A client of that Redis, which is emptied before and after."""
    with connect(redis_url) as client:
        client.flushall()
        yield client
        client.flushall()


def _stacks(tmp_path_factory):
    with ExitStack() as cleanup:

        def make(*, start=True, **variables):
            if settings.TEST_DATABASE_URL and "BATCHLINE_DATABASE_URL" not in variables:
                database = fresh_database(settings.TEST_DATABASE_URL)
                variables["BATCHLINE_DATABASE_URL"] = cleanup.enter_context(database)
            stack = Stack(tmp_path_factory.mktemp("stack"), **variables)
            cleanup.callback(stack.close)
            if start:
                if "BATCHLINE_REDIS_URL" not in variables:
                    stack.start_redis()
                stack.migrate()
                stack.start_worker()
                stack.start_web()
                stack.wait_ready()
            return stack

        yield make


@pytest.fixture
def make_stack(tmp_path_factory):
    """`make_stack(BATCHLINE_X=...)` gives a Stack whose `redis`, `web` and `worker` are ready.

    Nothing restarts them. With `start=False` it is an empty home, where nothing runs yet.
    """
    yield from _stacks(tmp_path_factory)


@pytest.fixture(scope="module")
def make_module_stack(tmp_path_factory):
    """As `make_stack`, for a stack that the tests of one file share."""
    yield from _stacks(tmp_path_factory)


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """One `batchline up` for the whole run: give each model a name of its own, and kill nothing."""
    for make in _stacks(tmp_path_factory):
        stack = make(start=False, BATCHLINE_ALLOW_CODE=1)
        stack.start_up()
        yield stack


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show a failed test's server logs."""
    report = yield
    if report.failed:
        report.sections += [(f"logs in {stack.folder}", stack.logs()) for stack in Stack.open]
    return report
