"""Tests the registry's admin pages and forms."""

import re
from html.parser import HTMLParser

import pytest

from batchline.core.config.options import to_data
from batchline.translators import option_types
from registry.models import Alias, AliasMove, ApiKey, ModelVersion, RegisteredModel
from tests.registry.frontends import Refused, uploaded
from tests.support.models import tensor

RICH = {
    "signature": {
        "inputs": [
            tensor("x", "INT64", [2], min=0, max=9007199254740993, tensor="input:0"),
            tensor(" note", "STRING", default="1", optional=True),
        ],
        "outputs": [tensor("y", "FP32", [-1, 4])],
        "parameters": [{"name": "mode", "type": "string", "choices": ["a, b", " c"]}],
    },
    "translator": {
        "name": "table",
        "options": {"columns": ["age", {"name": "city", "missing": [-1, "NA"]}], "labels": []},
    },
    "batching": {"max_delay_ms": 0.5},
    "examples": [{"inputs": {"x": [1, 2], " note": "two\nlines é"}, "tolerance": 1e-7}],
}


class FormFields(HTMLParser):
    """What a browser would send for a page's fields, untouched."""

    def __init__(self, page):
        super().__init__()
        self.values, self._open, self._inert = {}, None, False
        self.feed(page.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self._inert |= tag == "template"
        if self._inert:
            return
        if tag == "input" and "name" in given and given["type"] not in ("file", "submit"):
            if given["type"] != "checkbox" or "checked" in given:
                self.values.setdefault(given["name"], []).append(given.get("value", ""))
        elif tag in ("select", "textarea"):
            self._open, self.values[given["name"]] = (tag, given["name"]), ""
        elif tag == "option" and "selected" in given:
            self.values[self._open[1]] = given["value"]

    def handle_data(self, text):
        if self._open and self._open[0] == "textarea":
            self.values[self._open[1]] = text.removeprefix("\n").replace("\n", "\r\n")

    def handle_endtag(self, tag):
        self._inert &= tag != "template"
        if tag in ("select", "textarea"):
            self._open = None


def save(admin, path, changes):
    shown = FormFields(admin.client.get(f"/admin/registry/{path}/")).values
    return admin.post(path, **shown | changes)


def edit(admin, version, changes):
    save(admin, f"modelversion/{version.pk}/edit", changes)
    return ModelVersion.objects.latest("pk")


@pytest.mark.parametrize("config", [{}, RICH])
def test_saving_an_untouched_form_changes_nothing(admin, ready, config):
    version = ready(**config)
    assert edit(admin, version, {}).config == version.config
    assert ModelVersion.objects.count() == 1


def test_batching_and_examples_are_saved_in_place(admin, ready):
    version = ready(batching={"timeout_ms": 5})
    changes = {
        "batching-max_items": " 8 ",
        "batching-timeout_ms": "",
        "config-examples-rows": ["", "n1", "n2"],
        "config-examples-n1-inputs": "x: [1, 2]",
    }
    edited = edit(admin, version, changes)
    assert edited == version
    assert to_data(edited.config.batching) == {"max_items": 8}
    assert to_data(edited.config.examples) == [{"inputs": {"x": [1, 2]}}]


def test_varying_outputs_are_saved_in_place(admin, ready):
    version = ready()
    edited = edit(admin, version, {"config-varying_outputs": "y\r\n"})
    assert (edited, edited.config.varying_outputs) == (version, ("y",))


def test_editing_the_signatures_table_makes_a_new_version(admin, ready):
    version = ready(**RICH)
    changes = {
        "signature-inputs-rows": ["", "0", "new"],
        "signature-inputs-0-shape": "2, -1",
        "signature-inputs-0-min": "",
        "signature-inputs-new-name": "flag",
        "signature-inputs-new-datatype": "BOOL",
        "signature-inputs-new-shape": "[]",
        "signature-inputs-new-optional": "true",
    }
    edited = edit(admin, version, changes)
    assert (edited.number, edited.artifact) == (2, version.artifact)
    assert to_data(edited.config.signature.inputs) == [
        tensor("x", "INT64", [2, -1], max=9007199254740993, tensor="input:0"),
        tensor("flag", "BOOL", optional=True),
    ]
    assert edited.config.translator == version.config.translator


@pytest.mark.parametrize(
    ("name", "fields", "options"),
    [
        (
            "image-classification",
            {"resize": "256", "crop": "[]", "layout": "HWC", "labels": "tabby cat\r\n1\r\n"},
            {"resize": [256], "crop": [], "layout": "HWC", "labels": ["tabby cat", "1"]},
        ),
        (
            "text-embedding",
            {"normalize": "no", "prefix": "query: ", "max_tokens": "128"},
            {"normalize": False, "prefix": "query: ", "max_tokens": 128},
        ),
        (
            "table",
            {"columns-rows": ["", "a"], "columns-a-name": "age", "columns-a-missing": "-999, NA"},
            {"columns": [{"name": "age", "missing": [-999, "NA"]}]},
        ),
    ],
)
def test_a_translators_options_are_real_fields(admin, onnx_file, name, fields, options):
    fields = {f"translator-{name}-{key}": value for key, value in fields.items()}
    upload = {"name": "m", "file": uploaded(onnx_file), "translator": name}
    save(admin, "modelversion/add", upload | fields)
    assert to_data(ModelVersion.objects.get().config.translator) == {
        "name": name,
        "options": options,
    }


def test_every_option_of_every_translator_has_a_field(admin):
    names = FormFields(admin.client.get("/admin/registry/modelversion/add/")).values
    for name, kind in option_types().items():
        for option in kind.__struct_fields__:
            assert {f"translator-{name}-{option}", f"translator-{name}-{option}-rows"} & set(names)


@pytest.mark.parametrize(
    ("field", "text", "reason"),
    [
        ("batching-max_items", "many", "^Max items: expected a whole number"),
        ("signature-inputs-0-shape", "[2", "not valid YAML"),
        ("signature-inputs-0-shape", "-2", "^Shape: "),
        ("signature-inputs-0-name", "", "missing key `name`"),
        ("translator", "nothing", "unknown translator"),
        ("config-pool", "No\0", "^Pool: "),
    ],
)
def test_a_bad_value_is_shown_at_its_field(admin, ready, field, text, reason):
    url = f"/admin/registry/modelversion/{ready().pk}/edit/"
    page = admin.client.post(url, {"signature-inputs-rows": ["", "0"], field: text})
    assert re.search(reason, page.context["form"].non_field_errors()[0])
    assert f'id="id_{field}_error"' in page.text


def test_deleting_follows_the_rules(admin, ready, store):
    first, second = ready(), ready()
    with pytest.raises(Refused, match="needed by the alias live"):
        admin.post(f"modelversion/{first.pk}/delete", post="yes")
    admin.post(f"modelversion/{second.pk}/delete", post="yes")
    assert len(list(store.glob("*/"))) == 1
    admin.confirm(f"alias/{Alias.objects.get().pk}/delete")
    assert AliasMove.objects.latest("pk").summary == "removed from 1"
    admin.post(f"registeredmodel/{first.model_id}/delete", post="yes")
    assert not RegisteredModel.objects.exists()
    assert not list(store.glob("*/"))


def test_a_keys_limits_change_and_its_secret_is_not_shown_again(admin):
    token = admin.create_key("k", expires_at="2999-01-02T03:04:05")
    page = save(admin, f"apikey/{ApiKey.objects.get().pk}/change", {"models": "a, b"})
    key = ApiKey.objects.get()
    assert (key.model_names, key.expires_at.second) == (["a", "b"], 5)
    assert token not in page.text


def test_save_as_a_new_version_leaves_the_old_one_as_it_is(admin, ready):
    version = ready()
    url = f"/admin/registry/modelversion/{version.pk}/edit/"
    page = admin.client.get(url)
    admin.client.post(url, FormFields(page).values | {"batching-max_items": "8", "_new": "yes"})
    made = ModelVersion.objects.latest("pk")
    assert (made.number, made.artifact, made.parent) == (2, version.artifact, "m@1")
    assert made.config.batching.max_items == 8
    assert ModelVersion.objects.get(number=1).config == version.config


def test_a_models_description_and_tags_are_saved_together_or_not_at_all(admin, ready):
    model = ready().model
    path = f"registeredmodel/{model.pk}/change"
    page = admin.post(path, description="Two\r\nlines", tags="team = search\r\n\r\nitems")
    assert FormFields(page).values["tags"] == "items\r\nteam=search"
    for bad in ({"tags": "no good=1"}, {"description": "x" * 20_001}):
        page = admin.client.post(f"/admin/registry/{path}/", {"tags": "a=b"} | bad)
        assert page.context["form"].errors.keys() == bad.keys()
        assert bad.items() <= FormFields(page).values.items()
    model.refresh_from_db()
    assert (model.description, model.tags) == ("Two\nlines", {"items": "", "team": "search"})


def test_lineage_is_shown_from_both_ends(admin, ready):
    base, tuned = ready("base"), ready("tuned")
    path = f"modelversion/{tuned.pk}/change"
    with pytest.raises(Refused, match="was not registered before"):
        admin.post(path, parent="tuned@1")
    assert re.search(r"Made from</dt>\s*<dd><a [^>]*>base@1", admin.post(path, parent="base").text)
    page = admin.client.get(f"/admin/registry/registeredmodel/{base.model_id}/change/")
    assert re.search(r"Made into</dt>\s*<dd><a [^>]*>tuned@1", page.text)
