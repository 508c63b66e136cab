import io
import json
from datetime import timedelta
from time import time
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from django.contrib.auth.models import Group, Permission
from django.http import QueryDict
from django.utils import timezone

from batchline.cli import main
from batchline.core.config.version_config import LogConfig, VersionConfig
from batchline.core.data.generation import generating_signature
from batchline.core.data.items import Block, Items
from batchline.core.data.limits import Limits
from batchline.core.errors import BadRequest, InvalidConfig, ModelError
from inference.jobs.options import JobOptions
from inference.jobs.readers import delimited, jsonl, parquet
from inference.jobs.readers.rows import Reading
from inference.quality.feedback import label_files
from inference.quality.log.entry import LogEntry
from inference.quality.log.export import Selection, export
from inference.quality.log.lookup import find
from inference.quality.log.writer import write
from registry.admin.config_form import ConfigForm
from registry.auth.groups import make_groups
from registry.auth.keys import create_key
from registry.versions.edits import changed_config, check_names
from tests.inference.quality.log.test_log_files import log, names_in
from tests.support.models import tensor
from tests.support.prediction_log import bare_version, log_items


def exported(model, form="parquet", **selection):
    file = io.BytesIO(b"".join(export(model, form, Selection(**selection))))
    return pd.read_parquet(file) if form == "parquet" else pd.read_csv(file)


def bearer(name, **rights):
    return {"Authorization": f"Bearer {create_key(name, scope='manage', **rights)[1]}"}


def test_inputs_keep_their_names_and_other_columns_make_way(store):
    inputs = [tensor("time"), tensor("size", shape=[2], columns=["width", "height"])]
    outputs = [tensor("width"), tensor("status"), tensor("score", shape=[2])]
    version = bare_version("m", {"inputs": inputs, "outputs": outputs})
    results = {"width": [4], "status": [5], "score": [[6, 7]]}
    log_items(version, {"time": [1], "size": [[2, 3]]}, results)
    row = exported(version.model).iloc[0]
    names = "time", "width", "height", "output.width", "output.status", "status", "model_version"
    assert [row[name] for name in names] == [1, 2, 3, 4, 5, "ok", "m@1"]
    assert list(row["score"]) == [6, 7]
    assert timezone.now() - row["log.time"] < timedelta(minutes=5)
    assert exported(version.model, "csv").iloc[0]["score_1"] == 7


def test_a_spreadsheet_runs_no_text_of_a_csv(version):
    log(version, "=1+1", "-5", item_ids=["@a", "b"], errors={1: ModelError("+cmd")})
    table = exported(version.model, "csv")
    assert [*table["name"], table["id"][0], table["error"][1]] == ["'=1+1", "-5", "'@a", "'+cmd"]
    assert list(exported(version.model)["name"]) == ["=1+1", "-5"]


def test_versions_share_one_table_and_rows_can_be_chosen(version):
    log(version, "old", at=timezone.now() - timedelta(3))
    log(version, "failed", errors={0: ModelError("no")})
    log(version, "copy", source="shadow")
    second = bare_version("m", {"inputs": [tensor("name", "STRING")], "outputs": [tensor("y")]})
    log_items(second, {"name": ["new"]}, {"y": [1]})

    def names(**selection):
        return list(exported(version.model, **selection)["name"])

    assert names() == ["old", "failed", "new"]
    assert names(since=timezone.now() - timedelta(1), status="ok") == ["new"]
    assert names(version=1, source="shadow") == ["copy"]
    assert names(since=timezone.now()) == []
    third = bare_version("m", {"inputs": [tensor("name")], "outputs": [tensor("y")]})
    log_items(third, {"name": [1]}, {"y": [1]})
    with pytest.raises(BadRequest, match="one version at a time"):
        names()


def test_only_a_key_with_the_permission_reads_or_deletes(version, client):
    (id,) = log(version, "Quixote", item_ids=["a/b"])
    plain, reader = bearer("plain"), bearer("reader", may_read_log=True)
    elsewhere = bearer("elsewhere", may_read_log=True, models=["other"])
    route, body = "/api/v1/models/m/log", json.dumps({"ids": [id]})
    for key in (plain, elsewhere):
        assert client.get(f"/api/v1/lookup/{id}", headers=key).status_code == 404
        assert client.get(f"{route}/export", headers=key).status_code == 403
        assert (
            client.post(f"{route}/delete", body, "application/json", headers=key).status_code == 403
        )
    wider = {"name": "wider", "scope": "manage", "may_read_log": True}
    assert client.post("/api/v1/keys", wider, "application/json", headers=plain).status_code == 403
    assert client.get(route, headers=plain).json()["versions"][0]["rows"] == 1

    found = client.get("/api/v1/lookup/a/b", headers=reader).json()
    assert (found["id"], found["logged"][0]["inputs"]) == (id, {"x": [0, 0], "name": "Quixote"})
    later = {"format": "csv", "since": "2001-01-01T00:00:00Z"}
    assert b"Quixote" in client.get(f"{route}/export", later, headers=reader).getvalue()
    assert client.get(f"{route}/export?since=soon", headers=reader).status_code == 400
    deleted = client.post(f"{route}/delete", body, "application/json", headers=reader)
    assert (deleted.json(), names_in(version)) == ({"rows": 1}, [])


def test_only_a_user_with_the_permission_reads_or_deletes(version, client, django_user_model):
    (id,) = log(version, "<b>Quixote", item_ids=["Order-7"])
    make_groups("default")
    user = django_user_model.objects.create_user("ann", is_staff=True)
    user.groups.set(Group.objects.all())
    client.force_login(user)
    page = f"/admin/registry/registeredmodel/{version.model.pk}/log/"
    assert "you need the permission" in client.get(page).text
    assert "Quixote" not in client.get("/admin/lookup/", {"id": id}).text
    assert [client.get(page + more).status_code for more in ("export/", "delete/")] == [403, 403]

    user.user_permissions.add(Permission.objects.get(codename="read_log"))
    assert "&lt;b&gt;Quixote" in client.get("/admin/lookup/", {"id": "Order-7"}).text
    today = {"format": "jsonl", "last_day": timezone.now().date()}
    assert json.loads(client.get(f"{page}export/", today).getvalue())["request_id"] == id
    agreed = client.get(f"{page}delete/").context["consequences"].digest
    client.post(f"{page}delete/", {"ids": "other\r\nOrder-7\r\n", "agreed": agreed})
    assert names_in(version) == []


def test_the_commands_work_on_the_home(version, tmp_path):
    def run(*words):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    ids = log(version, "Quixote", "Zaphod")
    assert '"name": "Zaphod"' in run("lookup", ids[1])
    assert "deleted 1 row" in run("log", "delete", "m", ids[1])
    assert json.loads(run("log", "status", "m", "--json"))[0]["rows"] == 1
    run("log", "export", "m", "-o", tmp_path / "out.parquet", "--since", "2001-01-01")
    assert list(pd.read_parquet(tmp_path / "out.parquet")["name"]) == ["Quixote"]


def test_the_admins_form_starts_changes_and_stops_the_log():
    def edited(config, **fields):
        post = QueryDict(urlencode({f"log-{name}": text for name, text in fields.items()}))
        return changed_config(config, ConfigForm(config, post).changes())

    private = edited(VersionConfig(), percent="10", exclude="name")
    assert private.log == LogConfig(10, 30, ("name",))
    assert edited(private, keep_days="7").log == LogConfig(10, 7, ("name",))
    assert edited(private, exclude="").log == LogConfig(10, 30)
    assert edited(private, percent="", keep_days="", exclude="").log is None


def test_text_has_the_digits_that_a_reply_has(store):
    version = bare_version("m", {"inputs": [tensor("x", shape=[1, 2])], "outputs": [tensor("y")]})
    (id,) = log_items(version, {"x": [[[6.2, float("nan")]]]}, {"y": [0.1]})
    ((item,), _) = find(id, bool)
    assert (item["inputs"], item["outputs"]) == ({"x": [[6.2, None]]}, {"y": 0.1})
    assert b'"x":[[6.2,null]],"y":0.1,' in b"".join(export(version.model, "jsonl", Selection()))


def test_an_exclusion_hides_the_errors_of_earlier_rows(version):
    (id,) = log(version, "Zaphod", errors={0: ModelError("who is Zaphod?")})
    version.config = changed_config(version.config, {"log": {"exclude": ["name"]}})
    version.save(update_fields=["config_json"])
    shown = [find(id, lambda _: True), *export(version.model, "jsonl", Selection())]
    assert str(shown).count("model_error") == 2
    assert "Zaphod" not in str(shown)


def test_a_chat_is_left_out_in_both_its_forms_or_not_at_all():
    chats = generating_signature(chats=True)
    check_names(VersionConfig(log=LogConfig(exclude=("messages", "conversation"))), chats)
    with pytest.raises(InvalidConfig, match="name both"):
        check_names(VersionConfig(log=LogConfig(exclude=("messages",))), chats)


@pytest.mark.parametrize("form", ["parquet", "csv", "jsonl"])
def test_a_job_runs_each_row_of_an_export_with_its_own_parameters(store, tmp_path, form):
    top_k = {"name": "top_k", "type": "integer", "default": 1}
    signature = {"inputs": [tensor("x")], "outputs": [tensor("y")], "parameters": [top_k]}
    version, x = bare_version("m", signature), np.arange(4, dtype="f4")
    given = [{"top_k": 5}, {}, {"top_k": 5}, {"gone": 1}]
    inputs = [Block([at], {"x": x[at : at + 1]}, each) for at, each in enumerate(given)]
    write(version, [LogEntry(["r"], 4, inputs, Items(4, [Block([0, 1, 2, 3], {"y": x})]), time())])
    path = tmp_path / f"log.{form}"
    path.write_bytes(b"".join(export(version.model, form, Selection())))
    reading = Reading(version.config.signature, JobOptions(), Limits(), 2**30, tmp_path)
    (chunk,) = (
        {"parquet": parquet, "csv": delimited, "jsonl": jsonl}[form].read(path, reading).chunks
    )
    run = {x: b.parameters["top_k"] for b in chunk.items.blocks for x in b.tensors["x"].tolist()}
    assert run == {0: 5, 1: 1, 2: 5}
    assert chunk.items.errors[3].path == "parameters.gone"
    # As a file of labels it runs nothing, so its parameters do not matter.
    labelled = label_files._read(path, JobOptions(input_format=form), "y", tmp_path)
    assert not next(labelled.chunks).items.errors
