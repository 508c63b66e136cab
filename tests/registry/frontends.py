"""Drives the CLI, the management API and the admin by the same calls, to test a rule in each."""

import html
import json
import re

from click.testing import CliRunner
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from batchline.cli import main
from registry.api.urls import urlpatterns
from registry.auth.keys import create_key
from registry.models import Alias, ApiKey, RegisteredModel

# Each method of the management API, with a path such as `models/{model}` and its view.
ROUTES = [
    (
        method.upper(),
        re.sub(r"\(\?P<(\w+)>[^)]*\)", r"{\1}", str(each.pattern)[1:-3]),
        each.callback,
    )
    for each in urlpatterns
    for method in getattr(each.callback, "actions", ())
    if method != "head"
]


class Refused(Exception):
    """Raised with the error message that a front end showed its user."""


class Api:
    """Calls the management API with a key of its own."""

    def __init__(self, name="manager", scope="manage", **limits):
        token = create_key(name, scope=scope, **limits)[1]
        self.client = Client(headers={"Authorization": f"Bearer {token}"})

    def __call__(self, method, path, body=None):
        text = "" if body is None else json.dumps(body)
        return self.client.generic(method, f"/api/v1/{path}", text, "application/json")

    def upload(self, name, **fields):
        return self.client.post(f"/api/v1/models/{name}/versions", fields)

    def register(self, name, paths, config_file=None, trust_code=False):
        fields = {"config": uploaded(config_file)} if config_file else {}
        self._done(self.upload(name, file=[*map(uploaded, paths)], trust_code=trust_code, **fields))

    def set_alias(self, name, alias, number):
        self._done(self("PUT", f"models/{name}/aliases/{alias}", {"version": number}))

    def roll_back(self, name, alias):
        self._done(self("POST", f"models/{name}/aliases/{alias}/rollback"))

    def create_key(self, name, models=(), **fields):
        return self._done(self("POST", "keys", {"name": name, "models": models, **fields}))["key"]

    def rotate_key(self, name, hours):
        return self._done(self("POST", f"keys/{name}/rotate", {"grace_hours": hours}))["key"]

    def revoke_key(self, name):
        assert self("DELETE", f"keys/{name}").status_code == 204

    def _done(self, reply):
        if reply.status_code >= 400:
            assert reply.status_code < 500
            raise Refused(reply.json()["error"]["message"])
        return reply.json()


class Cli:
    """Runs `batchline` commands in this process."""

    def __call__(self, *arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        if result.exit_code:
            assert result.stdout == ""
            raise Refused(result.stderr)
        return result.stdout

    def register(self, name, paths, config_file=None, trust_code=False):
        options = ["--config", config_file] if config_file else []
        self("register", name, *paths, *options, *["--trust-code"] * trust_code)

    def set_alias(self, name, alias, number):
        self("alias", "set", name, alias, number)

    def roll_back(self, name, alias):
        self("alias", "rollback", name, alias)

    def create_key(self, name, models=(), signing=False, **fields):
        options = [f"--model={model}" for model in models] + ["--signing"] * signing
        options += [f"--{field}={value}" for field, value in fields.items()]
        return self("key", "create", name, *options).removesuffix("\n")

    def rotate_key(self, name, hours):
        return self("key", "rotate", name, "--grace", hours).removesuffix("\n")

    def revoke_key(self, name):
        self("key", "revoke", name)


class Admin:
    """Posts the admin's forms as a logged-in user."""

    def __init__(self, client, worker):
        self.client, self.worker = client, worker

    def confirm(self, path, query="", **fields):
        """Open a page that says what its button would do, and press the button."""
        page = self.client.get(f"/admin/registry/{path}/?{query}")
        return self.post(path, query, **agreement(page) | fields)

    def post(self, path, query="", /, **fields):
        page = self.client.post(f"/admin/registry/{path}/?{query}", fields, follow=True)
        if warned := re.search(r'name="_go_ahead" value="(\w+)">', page.text):
            for file in fields.get("file", ()):
                file.seek(0)
            return self.post(path, query, **fields | {"_go_ahead": warned[1]})
        assert page.status_code == 200
        errors = re.findall(
            r'class="(?:notice failed|errorlist|error)"[^>]*>(.*?)</(?:div|li)>', page.text, re.S
        )
        if errors:
            raise Refused(html.unescape(" ".join(errors)))
        return page

    def register(self, name, paths, config_file=None, trust_code=False):
        fields = {"config": uploaded(config_file)} if config_file else {}
        files = [*map(uploaded, paths)]
        self.post("modelversion/add", name=name, file=files, trust_code=trust_code, **fields)

    def set_alias(self, name, alias, number):
        model = RegisteredModel.objects.get(name=name)
        page = self.post(f"registeredmodel/{model.pk}/move", alias=alias, version=number)
        if (screen := page.redirect_chain[-1][0]).count("/promote/"):
            self.post(*screen.removeprefix("/admin/registry/").split("/?"), **agreement(page))
        self._settle(model)

    def roll_back(self, name, alias):
        row = Alias.objects.get(model__name=name, name=alias)
        self.confirm(f"alias/{row.pk}/rollback")
        self._settle(row.model)

    def create_key(self, name, models=(), scope="predict", **fields):
        page = self.post("apikey/add", name=name, models=", ".join(models), scope=scope, **fields)
        return re.search(r'id="key"[^>]*>(\w+)<', page.text)[1]

    def rotate_key(self, name, hours):
        page = self.post(f"apikey/{ApiKey.objects.get(name=name).pk}/rotate", grace_hours=hours)
        return re.search(r'id="key"[^>]*>(\w+)<', page.text)[1]

    def revoke_key(self, name):
        self.post(f"apikey/{ApiKey.objects.get(name=name).pk}/revoke")

    def _settle(self, model):
        self.worker.work()
        self.post(f"registeredmodel/{model.pk}/change")


def agreement(page):
    """The field by which a page's form agrees to the consequences that the page shows."""
    return dict(re.findall(r'name="(agreed)" value="(\w*)"', page.text))


def uploaded(path):
    return SimpleUploadedFile(path.name, path.read_bytes())
