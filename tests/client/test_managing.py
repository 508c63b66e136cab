"""The client does what the commands do on a server."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

import batchline
from batchline.cli import main
from tests.support import models

# Each command, with the client's method that does the same.
METHODS = {
    "alias approve": "decide",
    "alias check": "check_alias",
    "alias history": "moves",
    "alias list": "aliases",
    "alias pin": "pin_steps",
    "alias protect": "protect",
    "alias reject": "decide",
    "alias remove": "remove_alias",
    "alias require": "require",
    "alias requirements": "requirements",
    "alias rollback": "roll_back",
    "alias set": "set_alias",
    "alias unprotect": "unprotect",
    "alias unrequire": "remove_requirement",
    "alias withdraw": "decide",
    "canary set": "set_challenger",
    "canary show": "challenger",
    "canary stop": "stop_challenger",
    "collect": "collect",
    "compare": "comparison",
    "dataset add": "keep_dataset",
    "dataset delete": "delete_dataset",
    "dataset list": "datasets",
    "drift": "drift",
    "evaluate": "evaluate",
    "evaluation delete": "delete_evaluation",
    "evaluation list": "evaluations",
    "evaluation show": "evaluation",
    "failures": "failures",
    "feedback": "feedback_file",
    "import mlflow": "import_mlflow",
    "key create": "create_key",
    "key edit": "edit_key",
    "key list": "keys",
    "key revoke": "revoke_key",
    "key rotate": "rotate_key",
    "log delete": "delete_from_log",
    "log export": "export_log",
    "log status": "log_status",
    "logs": "logs",
    "lookup": "lookup",
    "model delete": "delete_model",
    "model edit": "edit_model",
    "model list": "models",
    "model names": "name_changes",
    "model teams": "team_changes",
    "optimize": "optimize",
    "predict": "jobs",
    "quality": "quality",
    "reference ignore": "ignore_drift",
    "reference remove": "remove_reference",
    "reference set": "set_reference",
    "reference show": "reference",
    "register": "register",
    "shadow set": "set_challenger",
    "shadow show": "challenger",
    "shadow stop": "stop_challenger",
    "status": "status",
    "team create": "create_team",
    "team delete": "delete_team",
    "team edit": "edit_team",
    "team list": "teams",
    "traffic": "traffic",
    "usage": "usage",
    "tune": "tune",
    "version delete": "delete_version",
    "version download": "download",
    "version edit": "edit_version",
    "version list": "versions",
    "version show": "version",
    "webhook add": "add_webhook",
    "webhook list": "webhooks",
    "webhook remove": "remove_webhook",
    "webhook rotate": "rotate_webhook",
}
ON_THE_SERVERS_MACHINE = {"claim", "environment", "manage", "serve", "up", "worker"}
# They read sources as the server does, which the light client cannot.
IN_THE_WHOLE_PACKAGE = {"apply", "export"}


def test_every_command_that_reaches_a_server_has_a_method_on_both_clients():
    context, commands = click.Context(main), set()
    for name in set(main.list_commands(context)) - ON_THE_SERVERS_MACHINE - IN_THE_WHOLE_PACKAGE:
        inner = getattr(main.get_command(context, name), "commands", [""])
        commands |= {f"{name} {each}".strip() for each in inner}
    assert commands == METHODS.keys()
    for name in set(METHODS.values()) - {"jobs"}:
        blocking, awaited = getattr(batchline.Client, name), getattr(batchline.AsyncClient, name)
        assert inspect.signature(blocking) == inspect.signature(awaited)
        assert inspect.iscoroutinefunction(awaited) > inspect.iscoroutinefunction(blocking)
        assert blocking.__doc__


@pytest.fixture
def client(connect, stack):
    return connect(stack.url, stack.manage_key)


def test_a_version_is_annotated_found_and_downloaded(client, linear, tmp_path, request):
    mark = request.node.callspec.id
    edit = {"metrics": {"auc": 0.5}, "params": {"depth": None}, "tags": {"by": mark}}
    assert client.edit_version(linear, **edit) == linear
    [found] = client.versions("client-linear", {"by": mark})
    assert {key: found[key] for key in edit} == edit
    with pytest.raises(batchline.BadRequest, match=r"metrics\.auc"):
        client.edit_version(linear, metrics={"auc": float("nan")})
    assert client.version("client-linear")["metrics"] == {"auc": 0.5}
    folder = client.download("client-linear@live", tmp_path / "got")
    original = models.linear_onnx(tmp_path / "original")
    assert (folder / "model.onnx").read_bytes() == original.read_bytes()


def test_keys_and_reports(client, linear, request):
    name = f"managing-{request.node.callspec.id}"
    assert client.create_key(name, models=["client-linear"])["key"]
    assert client.edit_key(name, rate=5)["rate"] == 5
    client.revoke_key(name)
    assert name in [key["name"] for key in client.keys(revoked=True)]
    assert "client-linear" in [model["name"] for model in client.status()["models"]]
    assert client.traffic("client-linear", "day")["period"] == "day"
    assert client.failures("client-linear", code="worker_crashed") == []
    with pytest.raises(batchline.NotFound):
        client.lookup("0" * 32)


def test_scripts_that_race_make_one_version_and_set_its_alias(manager, tmp_path):
    file = models.linear_onnx(tmp_path)

    def run(n):
        return manager.register("raced", file, if_changed=True, alias="next", tags={f"run{n}": n})

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(run, range(4))) == {"raced@1"}
    [version] = manager.versions("raced")
    assert version["aliases"] == ["live", "next"]
    assert version["tags"] == {f"run{n}": str(n) for n in range(4)}
    manager.delete_model("raced")
