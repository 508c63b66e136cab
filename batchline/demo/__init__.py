"""Registers the model of `up --demo`, which tells an iris's species from four measurements.

The measurements are in centimetres. scripts/train_demo.py rebuilds the model, and names the data's
source.
"""

import logging
import time
from pathlib import Path

from django.conf import settings

from batchline.core.config.version_config import VersionConfig, read_config
from batchline.demo.flowers import write_files
from registry.models import ModelVersion
from registry.versions.publish import create_version

logger = logging.getLogger(__name__)

NAME = "iris-demo"
_FOLDER = Path(__file__).parent


def register() -> None:
    """Register the demo model, unless it has a version that is ready or pending.

    It also writes sample files into the home's folder `demo`.
    """
    write_files(settings.BATCHLINE_HOME.path / "demo", _config().signature.inputs[0].columns)
    versions = ModelVersion.objects.filter(model__name=NAME)
    if not versions.exclude(status=ModelVersion.Status.FAILED).exists():
        create_version(NAME, _FOLDER / "model", _config(), created_by="batchline up --demo")


def wait() -> None:
    """Wait until a version is ready, or the newest has failed."""
    versions = ModelVersion.objects.filter(model__name=NAME).order_by("number")
    while not versions.filter(status=ModelVersion.Status.READY).exists():
        newest = versions.last()
        if newest is None:
            return
        if newest.status == ModelVersion.Status.FAILED:
            logger.error("%s failed: %s", newest, newest.error)
            return
        time.sleep(0.05)


def request() -> dict[str, object]:
    """Return an example body for the `predict` route."""
    return {"items": [{"inputs": _config().examples[0].inputs}]}


def _config() -> VersionConfig:
    return read_config((_FOLDER / "config.yaml").read_bytes())
