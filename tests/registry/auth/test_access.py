"""Tests which keys and users may call which routes and pages."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.test import Client
from django.urls import resolve
from django.utils import timezone

from registry.auth.keys import create_key, revoke_key
from registry.models import Alias, AliasMove, ApiKey, ModelVersion, RegisteredModel
from tests.registry.frontends import ROUTES, Admin, Api, Refused
from tests.support.models import python_model

PARTS = {"model": "m", "number": "1", "version": "1", "alias": "live", "name": "for-m", "id": "1"}
PARTS |= {"champion": "1", "challenger": "2"}
CALLS = [(method, path.format(**PARTS), view) for method, path, view in ROUTES]


def everything():
    tables = (RegisteredModel, ModelVersion, Alias, AliasMove)
    keys = ApiKey.objects.order_by("pk").values("name", "model_names", "revoked_at")
    return [list(table.objects.values()) for table in tables] + [list(keys)]


@pytest.mark.parametrize(("method", "path", "view"), CALLS)
def test_every_route_refuses_the_wrong_keys(ready, method, path, view):
    ready("m")
    create_key("for-m", models=["m"])
    nobody, revoked = Api("nobody"), Api("revoked")
    nobody.client = Client()
    revoke_key("revoked")
    expired = Api("expired", expires_at=timezone.now() - timedelta(seconds=1))
    predictor, other = Api("predictor", scope="predict"), Api("other", models=["other"])
    before = everything()
    for url in (path, f"{path}/"):
        assert resolve(f"/api/v1/{url}").func is view
        replies = [api(method, url, {"name": "m"}) for api in (nobody, revoked, expired, predictor)]
        assert [reply.status_code for reply in replies] == [401, 401, 401, 403]
        assert replies[0].json()["error"]["code"] == "unauthenticated"
        reply = other(method, url, {"name": "m"})
        if method == "GET" and path in ("models", "keys", "teams"):
            assert {row["name"] for row in reply.json()["results"]} <= {"other"}
        else:
            assert (reply.status_code, reply.json()["error"]["code"]) == (403, "forbidden")
    assert everything() == before


def test_a_limited_key_cannot_tell_which_other_models_exist(ready):
    ready("m")
    api = Api(models=["mine"])
    assert api("GET", "models/m").status_code == api("GET", "models/absent").status_code == 403


def test_a_limited_key_manages_its_own_models(ready, onnx_file):
    ready("m")
    api = Api(models=["mine"])
    api.register("mine", [onnx_file])
    assert [model["name"] for model in api("GET", "models").json()["results"]] == ["mine"]


@pytest.mark.parametrize(
    "wider",
    [
        {"models": []},
        {"models": ["a", "c"]},
        {"rate": None},
        {"rate": 11},
        {"expires_at": None},
        {"expires_at": "2999-01-01T00:00:00Z"},
    ],
)
def test_a_key_grants_no_more_than_it_has(wider):
    ends = timezone.now() + timedelta(days=1)
    api = Api(models=["a", "b"], rate=10, expires_at=ends)
    within = {"name": "new", "models": ["a"], "rate": 10, "expires_at": ends.isoformat()}
    assert api("POST", "keys", within | wider).status_code == 403
    assert api("POST", "keys", within).status_code == 201
    assert api("PATCH", "keys/new", wider).status_code == 403
    assert api("PATCH", "keys/manager", wider).status_code == 403


def test_trusting_code_is_a_permission_of_its_own(settings, tmp_path, worker):
    settings.BATCHLINE_ALLOW_CODE = True
    python_model(tmp_path)
    api = Api()
    with pytest.raises(Refused, match="a permission of its own"):
        api.register("m", [tmp_path / "model.py"], trust_code=True)
    with pytest.raises(Refused, match="cannot grant more"):
        api.create_key("wider", scope="manage", may_trust_code=True)


@pytest.fixture
def staff(django_user_model, client, worker):
    def log_in(*codenames):
        user = django_user_model.objects.create_user("staff", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return Admin(client, worker)

    return log_in


def test_in_the_admin_too(staff, settings, tmp_path):
    settings.BATCHLINE_ALLOW_CODE = True
    python_model(tmp_path)
    admin = staff("add_modelversion", "add_apikey")
    with pytest.raises(Refused, match="a permission of its own"):
        admin.register("m", [tmp_path / "model.py"], trust_code=True)
    admin.create_key("k", scope="manage", may_trust_code=True)
    assert not ApiKey.objects.get().may_trust_code


def test_a_viewer_sees_pages_and_changes_nothing(staff, ready):
    version, key = ready(), create_key("k")[0]
    names = ("registeredmodel", "modelversion", "alias", "aliasmove", "apikey")
    client = staff(*(f"view_{name}" for name in names)).client
    model, row = f"registeredmodel/{version.model_id}", f"modelversion/{version.pk}"
    for page in (*names, f"{model}/change", f"{row}/change", f"apikey/{key.pk}/change"):
        assert client.get(f"/admin/registry/{page}/").status_code == 200
        assert Client().get(f"/admin/registry/{page}/").url.startswith("/admin/login/")
    before = everything()
    for page in (
        *("modelversion/add", f"{row}/edit", f"{row}/delete"),
        *(f"{model}/change", f"{model}/move", f"{model}/delete"),
        *("apikey/add", f"apikey/{key.pk}/change", f"apikey/{key.pk}/revoke"),
        f"alias/{Alias.objects.get().pk}/delete",
    ):
        fields = {"post": "yes", "alias": "other", "version": 1, "description": "changed"}
        assert client.post(f"/admin/registry/{page}/", fields).status_code == 403, page
    assert everything() == before


def test_editing_is_no_way_around_the_permission_to_add(staff, ready):
    url = f"/admin/registry/modelversion/{ready().pk}/edit/"
    client = staff("change_modelversion").client
    assert client.post(url, {"batchifier": "none"}).status_code == 403
    assert client.post(url, {"batching-max_items": "3"}).status_code == 302
