"""Runs the source tests without a database, Redis or artifact store."""

import pytest


@pytest.fixture
def store():
    """Sources need none of the database, Redis and artifact store that the registry's tests get."""
