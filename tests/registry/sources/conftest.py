import pytest


@pytest.fixture
def store():
    """Sources need none of the database, Redis and artifact store that the registry's tests get."""
