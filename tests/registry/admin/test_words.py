"""The admin speaks of what the user sees, and not of the program behind it."""

import pytest
from django.contrib.auth.models import Group, User

from batchline.core.config.requirements import HOW_TO_TRUST
from batchline.core.errors import Forbidden, ModelError
from batchline.store.telemetry.failure_log import FailureBuffer, add_failures
from inference.try_it.run import logged_in
from registry.admin.forms import TrustForm

USERS = "/admin/auth/user"


@pytest.mark.parametrize(
    ("path", "words", "back"),
    [
        ("registry/modelversion/99/change/", "no such version", "/admin/registry/modelversion/"),
        (
            "registry/registeredmodel/99/compare/",
            "no such model",
            "/admin/registry/registeredmodel/",
        ),
        ("try/gone@2/", "nothing at this address", "/admin/"),
        ("mistyped/", "nothing at this address", "/admin/"),
    ],
)
def test_an_address_that_is_gone_says_so_and_leads_back(admin, path, words, back):
    page = admin.client.get(f"/admin/{path}")
    assert page.status_code == 404
    assert f"{words}. It may have been deleted" in page.text
    assert f'class="button" href="{back}"' in page.text


def test_a_page_that_is_not_allowed_says_who_can_allow_it(client, db):
    client.force_login(User.objects.create_user("new", is_staff=True))
    page = client.get("/admin/registry/apikey/add/")
    assert page.status_code == 403
    assert "An administrator can add you to a group" in page.text


def test_a_user_who_is_given_a_role_can_log_in_unless_staff_is_then_unticked(admin):
    viewer = Group.objects.get(name="viewer").pk
    passwords = dict.fromkeys(["password1", "password2"], "a long walk home")
    for name, groups in (("ann", [viewer]), ("bob", [])):
        admin.client.post(f"{USERS}/add/", {"username": name, "groups": groups, **passwords})
    staff = User.objects.filter(is_staff=True, is_superuser=False).values_list(
        "username", flat=True
    )
    assert list(staff.all()) == ["ann"]

    for user in User.objects.filter(username__in=["ann", "bob"]):
        fields = {"username": user.username, "is_active": "on", "groups": [viewer]}
        assert admin.client.post(f"{USERS}/{user.pk}/change/", fields).status_code == 302
    assert list(staff.all()) == ["bob"]


def test_a_failure_without_a_key_is_listed_under_its_user_or_job(admin, redis_client):
    noted = FailureBuffer()
    token = logged_in(User.objects.create_user("ann"))
    noted.note("request", "m@1", str(token), {0: ModelError("it broke")})
    noted.note("other", "m@1", f"job-{'0123abcd' * 4}", {0: ModelError("it broke")})
    add_failures(redis_client, noted.take())
    assert ">job 0123abcd<" in admin.client.get("/admin/failures/").text
    for path in ("failures/", "lookup/?id=request"):
        assert "ann (Try it)" in admin.client.get(f"/admin/{path}").text


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (HOW_TO_TRUST, "If you trust it, say so with “Trust its code”"),
        (
            "if you trust that code, use --trust-code",
            "if you trust that code, use “Trust its code”",
        ),
        ("run `batchline register --trust-code`", "run `batchline register --trust-code`"),
        ("set `trust_code`, or use --device cpu", "set “Trust its code”, or use --device cpu"),
    ],
)
def test_an_error_calls_an_option_by_the_label_of_its_field(message, shown):
    form = TrustForm({})
    form.refuse(Forbidden(message))
    assert form.non_field_errors()[0].startswith(shown)
