import pytest


@pytest.fixture
def store(settings, tmp_path, db):
    """An empty artifact store."""
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": tmp_path / "store"}}
    settings.STORAGES = settings.STORAGES | {"default": default}
