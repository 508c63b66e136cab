"""Tests the limits on failed admin log-ins."""

from ipaddress import ip_network

import pytest
from django.test import Client
from django.utils import timezone

from registry.auth import logins
from registry.models import LoginAttempt

pytestmark = pytest.mark.usefixtures("admin_user")


def log_in(password="password", address="192.0.2.1", name="admin", browser=None):
    fields = {"username": name, "password": password}
    return (browser or Client()).post("/admin/login/", fields, REMOTE_ADDR=address).status_code


def test_guessing_stops_at_that_address_and_for_a_while():
    assert [log_in("wrong") for _ in range(6)] == [200] * 5 + [429]
    assert (log_in(), log_in(address="192.0.2.2")) == (429, 302)
    LoginAttempt.objects.update(created_at=timezone.now() - logins.WINDOW)
    assert log_in() == 302


def test_guessing_from_everywhere_does_not_lock_out_a_known_browser(monkeypatch):
    monkeypatch.setattr(logins, "PER_ACCOUNT", 3)
    known = Client()
    assert log_in(browser=known) == 302
    known.post("/admin/logout/")
    assert [log_in("wrong", f"192.0.2.{n}") for n in range(4)] == [200] * 3 + [429]
    assert log_in(browser=known) == 302
    known.post("/admin/logout/")
    assert [log_in("wrong", browser=known) for _ in range(4)][-1] == 429


def test_one_network_cannot_try_every_account(monkeypatch):
    monkeypatch.setattr(logins, "PER_SOURCE", 3)
    statuses = [log_in("wrong", f"2001:db8::{n}", f"user{n}") for n in range(4)]
    assert statuses == [200] * 3 + [429]


def test_a_browser_is_known_only_for_its_own_account(django_user_model):
    django_user_model.objects.create_user("other", password="password", is_staff=True)
    browser = Client()
    assert log_in(name="other", browser=browser) == 302
    browser.post("/admin/logout/")
    for _ in range(5):
        log_in("wrong")
    assert log_in(browser=browser) == 429


@pytest.mark.parametrize(("trusted", "status"), [(True, 302), (False, 429)])
def test_only_a_declared_proxy_tells_callers_apart(settings, trusted, status):
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https") if trusted else None
    for n in range(6):
        guess = log_in("wrong", browser=Client(headers={"X-Forwarded-For": f"{n}, 192.0.2.7"}))
    assert (guess, log_in(browser=Client(headers={"X-Forwarded-For": "192.0.2.8"}))) == (
        429,
        status,
    )


@pytest.mark.parametrize(
    ("guesser", "owner"),
    [
        ("192.0.2.7:500{n}", "192.0.2.8:5000"),
        ("[2001:db8::{n}]:500{n}", "[2001:db8:1::7]:5000"),
        ("192.0.2.7, 10.1.0.{n}", "192.0.2.8, 10.1.0.1"),
        ("198.51.100.{n}, 192.0.2.7:1, 10.1.0.1:500{n}", "192.0.2.8:1, 10.1.0.1:5000"),
    ],
)
def test_callers_behind_balancers_have_an_allowance_each(settings, guesser, owner):
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    settings.BATCHLINE_TRUSTED_PROXIES = [ip_network("10.1.0.0/16")]
    for n in range(6):
        guess = log_in("wrong", browser=Client(headers={"X-Forwarded-For": guesser.format(n=n)}))
    assert (guess, log_in(browser=Client(headers={"X-Forwarded-For": owner}))) == (429, 302)


def test_a_refusal_behind_an_undeclared_balancer_names_the_setting(settings):
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    for n in range(6):
        browser = Client(headers={"X-Forwarded-For": f"192.0.2.{n}, 10.1.0.1"})
        response = browser.post("/admin/login/", {"username": "anyone", "password": "wrong"})
    assert (response.status_code, b"BATCHLINE_TRUSTED_PROXIES" in response.content) == (429, True)
