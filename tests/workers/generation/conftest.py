import pytest

from tests.support.generation import register_letters


@pytest.fixture(scope="session")
def letters(stack):
    return register_letters(stack, "letters")


@pytest.fixture(scope="session")
def actor(stack):
    return register_letters(stack, "actor", "actor.py")
