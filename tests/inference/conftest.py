import pytest

from tests.support.probe import Probe


@pytest.fixture(scope="session")
def shared_probe(stack):
    return Probe(stack, "probe")


@pytest.fixture
def probe(shared_probe):
    shared_probe.forget()
    yield shared_probe
    shared_probe.release()
    shared_probe.wait_queued(0)


@pytest.fixture(scope="session")
def other_key(stack):
    return {"Authorization": f"Bearer {stack.cli('key', 'create', 'other').stdout.strip()}"}
