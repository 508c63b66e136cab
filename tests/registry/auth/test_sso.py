"""Single sign-on against a real provider: who gets in, as whom, and what they lose."""

import html
import json
import os
import re
import subprocess
import sys
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.contrib.sessions.models import Session
from django.test import Client
from django.utils import timezone
from joserfc import jwt

from batchline.core.errors import BadRequest, Unauthenticated
from registry.auth.keys import create_key, find_caller
from registry.models import ApiKey, Identity
from registry.teams.teams import change_members, create_team
from tests.support.provider import running_provider

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PASSWORDS = "django.contrib.auth.backends.ModelBackend"
SSO = "registry.auth.sso.backend.SsoBackend"
PAGE = "/admin/registry/registeredmodel/"


@pytest.fixture(scope="module")
def provider():
    with running_provider() as provider:
        provider.client = provider.add_client("http://testserver/admin/login/callback/")
        yield provider


@pytest.fixture(autouse=True)
def sso(settings, provider):
    settings.BATCHLINE_OIDC_ISSUER = provider.url
    settings.BATCHLINE_OIDC_CLIENT_ID, settings.BATCHLINE_OIDC_CLIENT_SECRET = provider.client
    settings.BATCHLINE_OIDC_GROUPS = [
        ("eng", "publisher"),
        ("leads", "approver"),
        ("all", "viewer"),
        ("ml-*", "*"),
    ]
    settings.BATCHLINE_OIDC_SUPERUSERS = ["platform"]
    settings.AUTHENTICATION_BACKENDS = [PASSWORDS, SSO]


class Browser(Client):
    def __init__(self, provider):
        super().__init__()
        self.provider = provider

    def visit_provider(self, subject, target=PAGE, **form):
        """The callback's address, to which the provider sends the browser back."""
        self.asked = self.post("/admin/login/", {"sso": "1", "next": target})["Location"]
        return self.provider.http.post(self.asked, data={"sub": subject, **form}).headers[
            "Location"
        ]

    def come_back(self, callback):
        """Why the log-in was refused, or ""."""
        page = self.get(callback, follow=True)
        return html.unescape("".join(re.findall('<li class="error">(.*?)</li>', page.text)))

    @property
    def is_in(self):
        return self.get("/admin/").status_code == 200


@pytest.fixture
def log_in(provider):
    """`log_in(subject, groups, **claims)` gives a new browser, with its `refusal`."""

    def log_in(subject, groups, **claims):
        provider.set_person(subject, **({} if groups is None else {"groups": groups}), **claims)
        browser = Browser(provider)
        browser.refusal = browser.come_back(browser.visit_provider(subject))
        assert browser.is_in != bool(browser.refusal)
        return browser

    return log_in


def held(name):
    user = User.objects.get(username=name)
    return {group.name for group in user.groups.all()} | ({"all"} if user.is_superuser else set())


def edit_user(admin_client, user, **changes):
    url = f"/admin/auth/user/{user.pk}/change/"
    form = admin_client.get(url).context["adminform"].form
    fields = {bound.name: bound.value() for bound in form if bound.value()} | changes
    return admin_client.post(url, fields)


def test_each_log_in_gives_exactly_what_the_groups_are_mapped_to(log_in):
    create_team("fraud"), create_team("ads")
    sent = [
        "eng",
        "ml-fraud",
        "ml-unknown",
        "ml-viewer",
        "approver",
        "ads",
        "Platform",
        "x-ml-ads",
        7,
    ]
    log_in("ann", sent)
    assert held("ann") == {"publisher", "fraud"}
    assert not Group.objects.filter(name="unknown").exists()

    User.objects.get().groups.add(Group.objects.get(name="viewer"))
    log_in("ann", ["platform", "ml-ads"])
    assert held("ann") == {"all", "ads"}
    log_in("ann", "leads")
    assert held("ann") == {"approver"}


@pytest.mark.parametrize("groups", [None, [], ["publisher", "<b>"]])
def test_a_person_with_no_mapped_group_gets_no_account(log_in, groups):
    assert "None of your groups gives access" in log_in("ann", groups).refusal
    assert not User.objects.exists()


def test_losing_the_last_group_ends_the_open_sessions(log_in):
    earlier = log_in("ann", ["eng", "platform"])
    assert log_in("ann", None).refusal
    assert (earlier.is_in, held("ann")) == (False, set())


def test_a_session_ends_on_time_however_it_is_used(log_in, settings):
    browser = log_in("ann", ["eng"])
    ends = Session.objects.get().expire_date
    assert timedelta(hours=7.9) < ends - timezone.now() <= timedelta(hours=8)
    browser.session.save()
    assert Session.objects.get().expire_date == ends
    browser.visit_provider("ann")
    assert not browser.is_in


def test_a_lost_right_ends_the_manage_keys_that_use_it(log_in):
    create_team("fraud"), create_team("ads")
    log_in("ann", ["eng", "leads", "ml-fraud", "ml-ads"])
    for name, rights in {
        "fraud": {"team": "fraud"},
        "ads": {"team": "ads"},
        "approves": {"may_approve": True},
        "service": {"scope": "predict", "team": "fraud"},
        "bob's": {"team": "fraud", "owner": "bob"},
    }.items():
        create_key(name, **{"scope": "manage", "owner": "Ann"} | rights)

    def expired(*groups):
        log_in("ann", groups)
        return {key.name for key in ApiKey.objects.all() if key.status == "expired"}

    assert expired("eng", "leads", "ml-fraud", "ml-ads", "all") == set()
    assert expired("eng", "leads", "ml-ads") == {"fraud"}
    assert expired("eng", "ml-ads") == {"fraud", "approves"}
    assert expired("all", "ml-ads") == {"fraud", "approves", "ads"}


def test_manage_keys_work_only_while_their_owner_keeps_logging_in(log_in, admin_user):
    log_in("ann", ["eng"])
    kinds = [("manage", "Ann"), ("predict", "ann"), ("manage", "admin"), ("manage", "ci")]
    hers, *others = [create_key(" ".join(k), scope=k[0], owner=k[1])[1] for k in kinds]
    User.objects.update(last_login=timezone.now() - timedelta(days=29))
    assert find_caller(hers)
    User.objects.update(last_login=timezone.now() - timedelta(days=31))
    with pytest.raises(Unauthenticated, match="once its owner, Ann, logs in"):
        find_caller(hers)
    assert all(map(find_caller, others))
    log_in("ann", ["eng"])
    assert find_caller(hers)


def test_a_renamed_account_still_answers_for_its_keys(log_in, admin_client):
    log_in("u1", ["eng"])
    create_key("mine", scope="manage", owner="u1")
    edit_user(admin_client, User.objects.get(username="u1"), username="ann")
    log_in("u1", ["all"])
    assert [(key.owner, key.status) for key in ApiKey.objects.all()] == [("ann", "expired")]


@pytest.mark.parametrize("change", ["add_members", "remove_members"])
def test_only_the_provider_changes_a_linked_persons_teams(log_in, change):
    team = create_team("fraud")
    log_in("ann", ["eng", "ml-fraud"])
    with pytest.raises(BadRequest, match="at the provider"):
        change_members(team, **{change: ["ann"]})


def test_a_person_cannot_bring_back_the_key_of_a_right_that_they_lost(log_in):
    browser = log_in("ann", ["eng", "leads"])
    User.objects.get().user_permissions.add(Permission.objects.get(codename="change_apikey"))
    key, _ = create_key("mine", scope="manage", owner="ann", may_approve=True)
    url = f"/admin/registry/apikey/{key.pk}/change/"
    assert browser.post(url, {"rate": 5}).status_code == 302
    log_in("ann", ["eng"])
    assert browser.post(url, {"expires_at": ""}).status_code == 403


@pytest.mark.parametrize("how", ["deactivated", "deleted"])
def test_an_administrator_shuts_a_person_out_at_once(log_in, admin_client, how):
    browser = log_in("ann", ["eng"])
    key, user = create_key("ci", scope="manage", owner="ann")[0], User.objects.get(username="ann")
    if how == "deleted":
        admin_client.post(f"/admin/auth/user/{user.pk}/delete/", {"post": "yes"})
    else:
        edit_user(admin_client, user, is_active="")
        assert "deactivated" in log_in("ann", ["eng"]).refusal
    key.refresh_from_db()
    assert (browser.is_in, key.status) == (False, "expired")


def test_a_name_opens_no_account_until_an_administrator_links_it(log_in, admin_client):
    ann = User.objects.create_superuser("ann", "ann@example.com", "password")
    with_password = Client()
    with_password.force_login(ann)
    claims = {"preferred_username": "ANN", "email": ann.email, "email_verified": True}
    assert log_in("u1", ["eng"], **claims).refusal.endswith("the single sign-on id u1")
    assert not Identity.objects.exists()

    assert edit_user(admin_client, ann, sso_id="u1").status_code == 302
    assert with_password.get("/admin/").status_code == 302
    assert (log_in("u1", ["eng"], **claims).is_in, held("ann")) == (True, {"publisher"})
    refused = edit_user(admin_client, User.objects.get(username="admin"), sso_id="u1")
    assert "The user ann has this id" in refused.text


def test_an_account_follows_the_subject_at_one_issuer_and_keeps_its_name(log_in):
    log_in("u1", ["eng"], preferred_username="ann")
    log_in("u1", ["leads"], preferred_username="bob")
    assert [(user.username, held("ann")) for user in User.objects.all()] == [("ann", {"approver"})]
    assert "exists already" in log_in("u2", ["eng"], preferred_username="ann").refusal
    Identity.objects.update(issuer="https://earlier.example.com")
    assert "exists already" in log_in("u1", ["eng"], preferred_username="ann").refusal


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        ({"preferred_username": "cli:root"}, "cli-root"),
        ({"email": "ann@example.com", "email_verified": True}, "ann@example.com"),
        ({"email": "ann@example.com", "email_verified": False}, "auth0-1"),
    ],
)
def test_a_new_account_is_named_safely(log_in, claims, name):
    log_in("auth0|1", ["eng"], **claims)
    assert User.objects.get().username == name


def test_groups_are_found_in_a_nested_claim(log_in, settings):
    settings.BATCHLINE_OIDC_GROUPS_CLAIM = "realm_access.roles"
    log_in("ann", ["platform"], realm_access={"roles": ["eng"]})
    assert held("ann") == {"publisher"}


def test_groups_that_the_token_lacks_come_from_userinfo(provider, monkeypatch):
    def thin(_, user, scope):
        return {"sub": user.sub}

    monkeypatch.setattr("oidc_provider_mock._app.OpenIDCode.generate_user_info", thin)
    provider.set_person("u1", groups=["eng"], preferred_username="ann")
    browser = Browser(provider)
    assert (browser.come_back(browser.visit_provider("u1")), held("ann")) == ("", {"publisher"})


def test_too_many_groups_to_send_take_nothing_away(log_in, caplog):
    log_in("ann", ["eng"])
    assert log_in("ann", None, _claim_names={"groups": "src1"}).refusal
    assert (held("ann"), "a link in place of the groups" in caplog.text) == ({"publisher"}, True)


def test_a_linked_account_takes_no_password(log_in):
    log_in("ann", ["eng"])
    user = User.objects.get()
    user.set_password("password")
    user.save()
    page = Client().post("/admin/login/", {"username": "ann", "password": "password"})
    assert "This account logs in with single sign-on" in page.text


def test_turning_passwords_off_ends_their_sessions_too(log_in, admin_client, settings):
    assert 'name="password"' in Client().get("/admin/login/").text
    settings.BATCHLINE_PASSWORDS, settings.AUTHENTICATION_BACKENDS = False, [SSO]
    page = Client().post("/admin/login/", {"username": "admin", "password": "password"})
    assert (page.status_code, 'name="password"' in page.text) == (200, False)
    assert admin_client.get("/admin/").status_code == 302
    assert log_in("ann", ["eng"]).get(PAGE).status_code == 200


def test_a_callback_works_once_and_only_in_the_browser_that_began(provider):
    provider.set_person("ann", groups=["eng"])
    own, other = Browser(provider), Browser(provider)
    callback = own.visit_provider("ann")
    assert parse_qs(urlsplit(own.asked).query)["code_challenge_method"] == ["S256"]
    other.visit_provider("ann")
    assert ("another browser" in other.come_back(callback), other.is_in) == (True, False)
    assert own.get(callback)["Location"] == PAGE
    own.post("/admin/logout/")
    assert (bool(own.come_back(callback)), own.is_in) == (True, False)


def test_a_log_in_leads_to_no_other_site(provider):
    provider.set_person("ann", groups=["eng"])
    browser = Browser(provider)
    assert browser.get(browser.visit_provider("ann", "//other.invalid/"))["Location"] == "/admin/"


@pytest.mark.parametrize("wrong", ["aud", "iss", "exp", "nonce", "signature"])
def test_a_token_that_is_not_for_this_log_in_is_refused(log_in, caplog, monkeypatch, wrong):
    def encode(header, claims, *rest, encode=jwt.encode, **options):
        if wrong == "signature":
            return encode(header, claims, *rest, **options).rpartition(".")[0] + "." + "A" * 342
        return encode(header, claims | {wrong: 1 if wrong == "exp" else "other"}, *rest, **options)

    monkeypatch.setattr(jwt, "encode", encode)
    assert "The server's log says why" in log_in("ann", ["eng"]).refusal
    [logged] = [text for text in caplog.messages if text.startswith("single sign-on failed")]
    assert wrong in logged
    assert not User.objects.exists()


def test_a_failure_at_the_provider_is_explained(provider, log_in, settings, caplog):
    browser = Browser(provider)
    assert "did not let you in" in browser.come_back(browser.visit_provider("ann", action="deny"))
    written = "/admin/login/callback/?error=x&error_description=call+this+number"
    assert browser.come_back(written) == "Single sign-on failed. The server's log says why."
    settings.BATCHLINE_OIDC_CLIENT_SECRET = "mistyped"
    assert (bool(log_in("ann", ["eng"]).refusal), "invalid_client" in caplog.text) == (True, True)
    settings.BATCHLINE_OIDC_ISSUER = f"{provider.url}/mistyped"
    page = browser.post("/admin/login/", {"sso": "1"}, follow=True)
    assert ("Single sign-on failed" in page.text, "404" in caplog.text) == (True, True)


def test_without_an_issuer_there_is_no_trace_of_it(settings, admin_client, admin_user):
    settings.BATCHLINE_OIDC_ISSUER = ""
    assert Client().get("/admin/login/callback/").status_code == 404
    assert "sign-on" not in Client().post("/admin/login/", {"sso": "1"}).text
    assert "sign-on" not in admin_client.get(f"/admin/auth/user/{admin_user.pk}/change/").text


READ_SETTINGS = """
import json, os, runpy, sys
for variables in json.loads(sys.argv[1]):
    os.environ.update(variables)
    try:
        read = runpy.run_module("batchline.settings")
        print(read["BATCHLINE_OIDC_ISSUER"], read["BATCHLINE_OIDC_GROUPS"])
    except Exception as error:
        print(error)
    for name in variables:
        del os.environ[name]
"""


def test_settings_are_checked_at_the_start():
    good = {"OIDC_ISSUER": "https://a.test/x/", "OIDC_CLIENT_ID": "i", "OIDC_CLIENT_SECRET": "s"}
    cases = {
        "https://a.test/x [('cn=a,ou=b', 'viewer'), ('ml *', '*')]": good
        | {"OIDC_GROUPS": "cn=a%2Cou=b=viewer, ml * = *,"},
        "expected an https://": good | {"OIDC_ISSUER": "http://localhost.example.com"},
        "BATCHLINE_OIDC_CLIENT_SECRET": good | {"OIDC_CLIENT_SECRET": ""},
        "got 'eng'": good | {"OIDC_GROUPS": "eng"},
        "got 'eng=*'": good | {"OIDC_GROUPS": "eng=*"},
        "nobody could log in": {"PASSWORDS": "0"},
        "a path such as /ml": {"PATH_PREFIX": "/ml/../x"},
    }
    sets = [{f"BATCHLINE_{name}": text for name, text in case.items()} for case in cases.values()]
    command = [sys.executable, "-c", READ_SETTINGS, json.dumps(sets)]
    lines = subprocess.check_output(command, env=os.environ, text=True).splitlines()
    assert [words for words, line in zip(cases, lines, strict=True) if words not in line] == []
