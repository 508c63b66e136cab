"""Sets up two teams, `ours` and `theirs`, and ways to act as their members and keys."""

import pytest
from django.contrib.auth.models import Permission, User
from django.test import Client

from batchline.core.config.version_config import VersionConfig
from registry.teams.teams import create_team, find_team
from registry.versions import edits, publish
from tests.registry.frontends import Admin, Api


@pytest.fixture(autouse=True)
def teams(store):
    return create_team("ours"), create_team("theirs")


@pytest.fixture
def member(worker):
    """`member(*teams)` is a user with every permission, except that to reach all teams."""

    def log_in(*teams):
        user = User.objects.create_user("-".join(["in", *teams]), is_staff=True)
        user.user_permissions.set(Permission.objects.exclude(codename="reach_all_teams"))
        user.groups.set(map(find_team, teams))
        client = Client()
        client.force_login(user)
        return Admin(client, worker)

    return log_in


@pytest.fixture
def key():
    """`key(team)` is a manage key with every right."""

    def make(team=None, **more):
        rights = dict.fromkeys(["may_trust_code", "may_approve", "may_read_log"], True)
        return Api(f"of-{team or [*more, 'none'][0]}", team=team, owner="ann", **rights, **more)

    return make


@pytest.fixture
def owned(ready):
    """`owned(name, team)` makes the next version of a model, and gives the model to a team."""

    def make(name, team, **config):
        version = ready(name, **config)
        edits.edit_model(version.model, team=team)
        return version

    return make


@pytest.fixture
def manifest(tmp_path):
    """`manifest(step)` is the file of a pipeline with one step."""

    def write(step):
        file = tmp_path / f"calls-{step}" / "pipeline.yaml"
        file.parent.mkdir(exist_ok=True)
        spec = f"{{steps: [{{name: s, model: {step}}}], output: {{steps: [s]}}}}"
        file.write_text(f"kind: Pipeline\nspec: {spec}")
        return file

    return write


@pytest.fixture
def pipeline(manifest):
    """`pipeline(name, team, step)` makes a ready pipeline with one step."""

    def make(name, team, step):
        publish.create_model(name, team=team)
        version = publish.create_version(name, manifest(step).parent, VersionConfig())
        publish.mark_ready(version, version.config, version.inspection)
        version.refresh_from_db()
        return version

    return make
