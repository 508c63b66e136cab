"""Nothing is deleted that queued items may need."""

import pytest

from registry.models import ModelVersion
from registry.versions import publish
from tests.registry.frontends import Refused


def test_deleting_is_refused_while_the_queues_cannot_be_read(
    cli, api, admin, ready, onnx_file, settings, tmp_path
):
    first, second = ready(), ready()
    pending = publish.create_version("m", onnx_file.parent, first.config)
    running, settings.BATCHLINE_REDIS_URL = settings.BATCHLINE_REDIS_URL, f"unix://{tmp_path}/none"
    for command in (("version", "delete", "m", 2), ("model", "delete", "m", "--yes")):
        with pytest.raises(Refused, match=r"queued items, which cannot be counted.*batchline up"):
            cli(*command)
    assert api("DELETE", "models/m/versions/2").status_code == 409
    with pytest.raises(Refused, match="cannot be counted"):
        admin.post(f"modelversion/{second.pk}/delete", post="yes")
    # No item is ever queued for a version that is not ready.
    cli("version", "delete", "m", pending.number)
    assert set(ModelVersion.objects.all()) == {first, second}

    settings.BATCHLINE_REDIS_URL = running
    cli("version", "delete", "m", 2)
    assert list(ModelVersion.objects.all()) == [first]
