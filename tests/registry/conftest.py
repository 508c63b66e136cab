"""Sets up the registry in this process, with a stand-in worker. tests/e2e uses real workers."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from batchline.core.config.version_config import RAW, STACK, parse_config
from batchline.core.versions import InspectionResult
from registry.models import AliasMove, ModelVersion
from registry.releases import aliases
from registry.versions import publish
from tests.registry.frontends import Admin, Api, Cli
from tests.support.models import config, scale_onnx

SIGNATURE = parse_config(config("FP32", [2])).signature


class StandInWorker:
    """Settles pending rows, whenever the code under test waits, without loading anything."""

    gate_error = ""

    def work(self, _seconds=None):
        for version in ModelVersion.objects.filter(status="pending").order_by("pk"):
            given = version.config
            complete = replace(
                given,
                signature=given.signature if given.signature.inputs else SIGNATURE,
                translator=given.translator or RAW,
                batchifier=given.batchifier or STACK,
            )
            publish.mark_ready(
                version, complete, InspectionResult(caller_signature=complete.signature)
            )
        for move in AliasMove.objects.filter(status="pending"):
            aliases.finish_move(move, self.gate_error)


@pytest.fixture(autouse=True)
def store(settings, tmp_path, db, monkeypatch, redis_url):
    """The folder of the artifact store. What waits for a commit runs at once."""
    location = tmp_path / "store"
    location.mkdir()
    default = settings.STORAGES["default"] | {"OPTIONS": {"location": str(location)}}
    settings.STORAGES = settings.STORAGES | {"default": default}
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    monkeypatch.setattr("django.db.transaction.on_commit", lambda function: function())
    return location


@pytest.fixture
def worker(monkeypatch):
    worker = StandInWorker()
    clock = SimpleNamespace(sleep=worker.work, monotonic=lambda: 0)
    monkeypatch.setattr("registry.releases.aliases.time", clock)
    monkeypatch.setattr("batchline.cli.register.time", clock)
    monkeypatch.setattr("batchline.client.versions.time", clock)
    monkeypatch.setattr("batchline.client.mlflow_import.importer.time", clock)
    return worker


@pytest.fixture
def onnx_file(tmp_path):
    scale_onnx(tmp_path / "source", shape=[2])
    return tmp_path / "source" / "model.onnx"


@pytest.fixture
def ready(onnx_file, worker):
    """`ready(name, **config)` makes the next version of a model."""

    def make(name="m", **fields):
        version = publish.create_version(name, onnx_file.parent, parse_config(fields))
        worker.work()
        version.refresh_from_db()
        return version

    return make


@pytest.fixture
def api(worker):
    return Api(may_trust_code=True)


@pytest.fixture
def admin(admin_client, worker):
    return Admin(admin_client, worker)


@pytest.fixture
def cli(worker):
    return Cli()


@pytest.fixture(params=["cli", "api", "admin"])
def frontend(request):
    """Run the test once through each of the CLI, the management API and the admin."""
    return request.getfixturevalue(request.param)
