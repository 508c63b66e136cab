import pytest

from tests.support.prediction_log import bare_version

SIGNATURE = {
    "inputs": [
        {"name": "x", "datatype": "FP32", "shape": [2]},
        {"name": "name", "datatype": "STRING", "shape": [], "optional": True},
    ],
    "outputs": [{"name": "x", "datatype": "FP64", "shape": []}],
}


@pytest.fixture
def store(settings, tmp_path, transactional_db, redis_client):
    """An empty artifact store. Threads may use the database."""
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": tmp_path / "store"}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    return tmp_path / "store"


@pytest.fixture
def version(store):
    return bare_version("m", SIGNATURE)
