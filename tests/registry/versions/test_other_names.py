"""A model's other names: who may set them, that no name is shared, and their history."""

import json

import pytest

from batchline.core.errors import BadRequest, Conflict
from registry.models import Alias, RegisteredModel
from registry.queries import listing
from registry.versions import edits, publish
from registry.versions.other_names import all_other_names, change_other_names
from tests.registry.frontends import Admin, Api, Cli, Refused

HUB_NAME = "sentence-transformers/all-MiniLM-L6-v2"


def change(frontend, model, add=(), remove=()):
    if isinstance(frontend, Cli):
        options = [f"--add-name={n}" for n in add] + [f"--remove-name={n}" for n in remove]
        frontend("model", "edit", model, *options)
    elif isinstance(frontend, Admin):
        row = RegisteredModel.objects.get(name=model)
        kept = [each.name for each in row.other_names.all() if each.name not in remove]
        frontend.post(f"registeredmodel/{row.pk}/change", other_names="\r\n".join([*kept, *add]))
    else:
        body = {"add_other_names": add, "remove_other_names": remove}
        frontend._done(frontend("PATCH", f"models/{model}", body))


def test_names_are_added_and_removed_and_each_change_is_recorded(frontend):
    publish.create_model("a")
    change(frontend, "a", [HUB_NAME, "llama3.2:1b"])
    change(frontend, "a", [HUB_NAME], ["llama3.2:1b"])
    assert all_other_names() == {HUB_NAME: "a"}
    rows = listing.name_changes("a")
    assert [str(row) for row in rows] == [
        "llama3.2:1b removed",
        "llama3.2:1b added",
        f"{HUB_NAME} added",
    ]
    assert all(row.changed_by for row in rows)


def test_a_name_belongs_to_one_model(frontend, onnx_file):
    publish.create_model("a")
    publish.create_model("b")
    change(frontend, "a", ["whisper-1"])
    with pytest.raises(Refused, match="stands for a"):
        change(frontend, "b", ["free", "whisper-1"])
    with pytest.raises(Refused, match="a model's own name"):
        change(frontend, "b", ["a"])
    with pytest.raises(Refused, match="is taken"):
        frontend.register("whisper-1", [onnx_file])
    assert all_other_names() == {"whisper-1": "a"}
    assert RegisteredModel.objects.count() == 2


def test_a_key_for_some_models_takes_over_no_name(api):
    change_other_names(publish.create_model("secret"), "", ["whisper-1"])
    publish.create_model("mine")
    limited = Api("limited", models=["mine", "whisper-1"])
    for name in ("whisper-1", "free"):
        assert limited("PATCH", "models/mine", {"add_other_names": [name]}).status_code == 403
    refusal = limited("POST", "models", {"name": "whisper-1"})
    assert (refusal.status_code, "secret" in refusal.text) == (409, False)
    assert limited("PATCH", "models/mine", {"description": "Still mine"}).status_code == 200


def test_a_protected_model_keeps_its_names(ready):
    model = ready().model
    Alias.objects.update(protected=True)
    change_other_names(model, "", [HUB_NAME])
    with pytest.raises(Conflict, match="m@live is protected"):
        change_other_names(model, "", remove=[HUB_NAME])


@pytest.mark.parametrize(
    "names",
    [[""], ["a@1"], ["a b"], ["a\n"], ["a/"], ["a/../b"], ["a/embed"], ["a" * 201], ["\0"]],
    ids=repr,
)
def test_a_name_that_a_route_could_misread_is_refused(names):
    with pytest.raises(BadRequest, match="other_names"):
        change_other_names(publish.create_model("a"), "", names)


def test_a_model_has_at_most_32():
    model = publish.create_model("a")
    change_other_names(model, "", [f"N{number}" for number in range(32)])
    with pytest.raises(BadRequest, match="at most 32"):
        change_other_names(model, "", ["more"])


def test_the_history_outlives_the_model_whose_names_are_then_free(api, cli):
    change_other_names(publish.create_model("a"), "ann", ["whisper-1"])
    assert api("GET", "models/a").json()["other_names"] == ["whisper-1"]
    edits.delete_model(RegisteredModel.objects.get(), "bo")
    history = api("GET", "models/a/name-changes").json()["results"]
    assert [(row["change"], row["changed_by"]) for row in history] == [
        ("removed", "bo"),
        ("added", "ann"),
    ]
    assert json.loads(cli("model", "names", "a", "--json")) == history
    assert publish.create_model("whisper-1")
