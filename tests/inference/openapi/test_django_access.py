"""Opens every admin page without a log-in or a permission, and the API as `runserver` has it."""

import re
from collections import defaultdict

import pytest
from django.contrib.auth.models import Permission
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.test.utils import CaptureQueriesContext

from registry.auth.keys import create_key
from registry.models import Alias, ModelVersion, RegisteredModel
from tests.inference.openapi.finding import OPEN, Found, admin_paths, api_routes

MODEL = "guarded-model"
FOR_ALL_STAFF = re.compile(r"/admin/((login|logout|password_change|password_change/done|jsi18n)/)?")


@pytest.fixture
def pages(db, settings, redis_client):
    """Each path with its address, which names a real row where the page is of a model."""
    settings.MIDDLEWARE = [name for name in settings.MIDDLEWARE if "whitenoise" not in name]
    model = RegisteredModel.objects.create(pk=1, name=MODEL)
    version = ModelVersion.objects.create(pk=1, model=model, number=1, status="ready")
    Alias.objects.create(pk=1, model=model, name="live", version=version)
    values = defaultdict(lambda: 1, ref=MODEL, app_label="registry")
    values["content_type_id"] = ContentType.objects.get_for_model(model).pk
    # Where a log-in by single sign-on ends, so it is public. test_sso.py has its tests.
    paths = [path for path in admin_paths() if path != "/admin/login/callback/"]
    return {path: Found("", path).filled(values) for path in paths}


@pytest.fixture
def staff(client, django_user_model):
    user = django_user_model.objects.create_user("staff", is_staff=True)
    client.force_login(user)
    return user


def test_no_route_of_the_api_answers_without_a_key(pages, client):
    values = defaultdict(lambda: 1, dict.fromkeys(["model", "name", "ref"], MODEL))
    closed = [route for route in api_routes() if not OPEN.fullmatch(str(route))]
    replies = {str(route): client.generic(route.method, route.filled(values)) for route in closed}
    assert [route for route, reply in replies.items() if reply.status_code != 401] == []


def test_every_page_needs_a_log_in_and_a_key_is_none(pages, client):
    headers = {"Authorization": f"Bearer {create_key('all', scope='manage')[1]}"}
    del pages["/admin/login/"], pages["/admin/logout/"]
    for address in pages.values():
        for send in (client.get, client.post):
            reply = send(address, headers=headers)
            assert reply.get("Location", "").startswith("/admin/login/"), address


def test_staff_with_no_permission_see_nothing(pages, client, staff):
    # Django's own: all but the first answer 404.
    for path in ("logout/", "{url}", "{app_label}/", "r/{content_type_id}/{object_id}/"):
        del pages[f"/admin/{path}"]
    wrong = {}
    for path, address in pages.items():
        for send in (client.get, client.post):
            reply = send(address, follow=True)
            harmless = FOR_ALL_STAFF.fullmatch(reply.request["PATH_INFO"])
            refused = harmless or reply.status_code in (403, 405)
            if not refused or MODEL in reply.text.replace(address, ""):
                wrong[send.__name__, path] = reply.status_code
    assert wrong == {}


def test_a_viewer_changes_nothing(pages, client, staff):
    staff.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    del pages["/admin/logout/"]
    sent = {"post": "yes", "alias": "live", "version": 1, "name": "new", "description": "new"}
    wrote = re.compile(r'(INSERT INTO|UPDATE|DELETE FROM) "(?!django_session)')
    for address in pages.values():
        with CaptureQueriesContext(connection) as queries:
            assert client.post(address, sent).status_code < 500, address
        assert [query["sql"] for query in queries if wrote.match(query["sql"])] == [], address
