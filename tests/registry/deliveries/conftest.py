"""Gives the delivery tests real commits."""

import pytest


@pytest.fixture
def store():
    """These tests keep real commits, which the registry's other tests replace."""
