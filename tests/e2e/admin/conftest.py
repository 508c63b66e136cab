"""One browser for the admin's tests, on the shared `stack`. Give each model a name of its own."""

import os
from functools import cache

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_browser

expect.set_options(timeout=60_000)

USERS = """
from django.contrib.auth.models import Group, User
User.objects.filter(username__startswith="browser").delete()
User.objects.create_superuser("browser", password={0!r})
second = User.objects.create_user("browser-approver", password={0!r}, is_staff=True)
second.groups.add(Group.objects.get(name="approver"))
"""


# Playwright runs an event loop in this thread, so it must end before other folders' tests begin.
@pytest.fixture(scope="package")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="package")
def logged_in(browser, stack):
    """`logged_in(user)` is a browser context in which that user has logged in."""
    password = os.urandom(12).hex()
    stack.python(USERS.format(password))

    @cache
    def log_in(user):
        # A badge that pulses has the browser paint 60 frames a second.
        context = browser.new_context(base_url=stack.url, reduced_motion="reduce")
        context.set_default_timeout(60_000)
        with context.new_page() as page:
            page.goto("/admin/")
            page.get_by_label("Username").fill(user)
            page.get_by_label("Password").fill(password)
            page.get_by_role("button", name="Log in").click()
            expect(page.get_by_role("button", name="Log out")).to_be_visible()
        return context

    return log_in


@pytest.fixture
def visitor(logged_in, stack):
    """`visitor(user)` opens a new tab of "browser", a superuser, or of "browser-approver".

    The test fails if a script raises, or if anything is loaded from elsewhere.
    """
    pages, problems = [], []
    own = (stack.url, "blob:", "data:")

    def open_tab(user="browser"):
        page = logged_in(user).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
        pages.append(page)
        return page

    yield open_tab
    for page in pages:
        page.close()
    assert not problems


@pytest.fixture
def page(visitor):
    """A new tab of the superuser's."""
    return visitor()
