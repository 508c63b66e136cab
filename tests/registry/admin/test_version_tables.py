import html
import re

import pytest
from django.contrib.auth.models import Group, User
from django.urls import reverse

from batchline.core.metadata import VersionMetadata
from registry.models import ModelVersion
from registry.versions.metadata import set_metadata
from tests.registry.frontends import Refused, uploaded

# The metrics and params of versions 1 to 4. MLflow's params are text.
RECORDED = [
    ({"auc": 0.9, "<i>": 1}, {"depth": "10", "seed": 0}),
    ({"auc": 0.95}, {"depth": None, "seed": 0}),
    ({}, {"seed": "0"}),
    ({"auc": -0.1}, {"depth": 9, "seed": 0, "note": "<script>"}),
]


@pytest.fixture
def get(admin, ready):
    for metrics, params in RECORDED:
        set_metadata(version := ready(), VersionMetadata(metrics=metrics, params=params))

    def get(page, **query):
        reply = admin.client.get(reverse(f"admin:{page}", args=[version.model_id]), query)
        assert reply.status_code == 200
        assert not re.search("<i>|<script>", reply.text)
        return reply.text

    return get


def test_versions_sort_by_any_metric_or_param_and_those_without_it_come_last(get):
    expected = {
        "-metrics.auc": "2143",
        "metrics.auc": "4123",
        "params.depth": "4123",
        "-params.depth": "1423",
        "metrics.unknown": "4321",
    }
    pages = {sort: get("model_versions", sort=sort) for sort in expected}
    assert {s: "".join(re.findall(r'id="row-(\d)', page)) for s, page in pages.items()} == expected


def compared(page):
    """The panel's rows as their texts, with a star before the label of one that differs."""
    panel = page[page.index('id="side-by-side"') :]
    rows = re.findall(r'<tr( class="differs")?><th scope="row">(.*?)</tr>', panel, re.S)
    texts = [html.unescape(re.sub("<[^>]*>", " ", "*" * bool(d) + row)).split() for d, row in rows]
    return {label: values for label, *values in texts}


def test_chosen_versions_stand_side_by_side(get):
    page = get("model_compare", v=[4, 3, 1, 99, "x"])
    rows = compared(page)
    assert rows["*auc"] == ["-0.1", "\N{EN DASH}", "0.9"]
    assert rows["*depth"] == ["9", "\N{EN DASH}", "10"]
    assert "1 param is the same" in page
    assert len(set(rows["Files"])) == 1


def test_the_champion_and_its_challenger_are_compared_by_default(get):
    assert compared(get("model_compare", version=2))["*auc"] == ["0.9", "0.95"]


def test_the_admin_sets_metadata_and_keeps_what_changed_meanwhile(admin, onnx_file):
    typed = {"metrics": "auc = 0.9\r\nold=1", "params": 'cap=null\nid="7"\nold=x', "tags": "a=b"}
    admin.post("modelversion/add", name="m", file=uploaded(onnx_file), **typed)
    version = ModelVersion.objects.get()
    path = f"modelversion/{version.pk}/change"
    form = admin.client.get(f"/admin/registry/{path}/").context["form"]
    shown = {field.name: field.value() for field in form} | {"_seen": form.seen()}
    set_metadata(version, VersionMetadata(metrics={"f1": 0.5}, params={"new": "1"}))
    with pytest.raises(Refused, match="auc: expected a finite number"):
        admin.post(path, **shown | {"metrics": "auc=nan"})
    admin.post(path, **shown | {"metrics": "auc=0.8", "params": 'cap=null\nid="7"'})
    version.refresh_from_db()
    assert (version.metrics, version.tags) == ({"auc": 0.8, "f1": 0.5}, {"a": "b"})
    assert version.params == {"cap": None, "id": "7", "new": "1"}


def test_only_those_who_may_change_a_version_download_its_files(admin, ready, onnx_file, client):
    url = reverse(
        "admin:registry_modelversion_file", args=[ready().pk], query={"path": "model.onnx"}
    )
    assert admin.client.get(url).getvalue() == onnx_file.read_bytes()
    viewer = User.objects.create(username="viewer", is_staff=True)
    viewer.groups.add(Group.objects.get(name="viewer"))
    client.force_login(viewer)
    assert client.get(url).status_code == 403
