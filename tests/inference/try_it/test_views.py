"""Who may try and save, and what the page does when there is nothing to try."""

import json

import pytest
from django.contrib.auth.models import Permission

from batchline.core.config.version_config import parse_config
from batchline.core.errors import Unauthenticated
from batchline.core.versions import InspectionResult
from inference.serving.auth import current_caller
from inference.serving.context import run_from_thread
from inference.try_it.run import MAX_EXAMPLE_BYTES, logged_in
from registry.models import Artifact, ModelVersion, RegisteredModel
from tests.support.models import config

EXAMPLE = {"inputs": {"x": [1, 2]}, "outputs": {"y": [2, 4]}}


@pytest.fixture
def version(db, settings):
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    row = ModelVersion(model=RegisteredModel.objects.create(name="m"), number=1, status="ready")
    row.artifact = Artifact.objects.create(digest="0", size=0, files=[])
    row.config = parse_config(config("FP32", [2]))
    row.inspection = InspectionResult(caller_signature=row.config.signature)
    row.save()
    return row


def save(client, text, **more):
    return client.post("/admin/try/m@1/save/", {"example": text, **more}, follow=True)


def examples(version):
    version.refresh_from_db()
    return [(example.inputs, example.outputs) for example in version.config.examples]


def test_a_viewer_may_try_but_not_save(client, django_user_model, version):
    user = django_user_model.objects.create_user("viewer", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="view_modelversion"))
    client.force_login(user)
    assert client.get("/admin/try/m@1/").status_code == 200
    assert save(client, json.dumps(EXAMPLE)).status_code == 403
    assert examples(version) == []


def test_an_example_is_saved_once_and_its_outputs_only_if_asked(admin_client, version):
    for more in ({"outputs": "on"}, {"outputs": "on"}, {}):
        save(admin_client, json.dumps(EXAMPLE), **more)
    assert examples(version) == [tuple(EXAMPLE.values()), (EXAMPLE["inputs"], {})]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "truncated"),
        ('{"inputs": {"x": [1]}}', "expected shape [2]"),
        (" " * (MAX_EXAMPLE_BYTES + 1), "at most"),
    ],
    ids=["cut", "misfit", "large"],
)
def test_an_example_that_cannot_be_saved_says_why(admin_client, version, text, cause):
    assert cause in save(admin_client, text).text
    assert examples(version) == []


def test_a_model_with_no_live_version_leads_to_what_there_is(admin_client, version):
    assert admin_client.get("/admin/try/m/").url == "/admin/try/m@1/"
    ModelVersion.objects.update(status="pending")
    assert "no ready version" in admin_client.get("/admin/try/m/", follow=True).text
    assert "status is pending" in admin_client.get("/admin/try/m@1/", follow=True).text
    for ref in ("m@2", "other", "M@", "%00"):
        assert admin_client.get(f"/admin/try/{ref}/").status_code == 404


def test_a_try_is_answered_under_wsgi_too(admin_client, version):
    reply = admin_client.post("/admin/try/m@1/run/", {"input-0": "[1,"})
    (event,) = map(json.loads, b"".join(reply.streaming_content).splitlines())
    assert 'data-wrong="x"' in event["result"]


def test_the_text_of_a_log_in_is_no_key(admin_user, redis_client):
    token = logged_in(admin_user)
    assert run_from_thread(current_caller(token)).name == admin_user.username
    with pytest.raises(Unauthenticated):
        run_from_thread(current_caller(str(token)))
