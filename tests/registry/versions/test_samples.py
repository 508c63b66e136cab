"""How a training sample is stored, inherited and deleted."""

import json

import pytest

from batchline.client.example.sampling import sample_example
from batchline.core.config.options import to_data
from registry.models import ModelVersion, StoredSample
from registry.versions import publish
from tests.registry.frontends import Api, uploaded

MARKUP = "<img src=x>"


def sample_of(text):
    sample = to_data(sample_example([{MARKUP: text}] * 5, None, True))
    return sample | {"rows": [row | {"answer": {MARKUP: text}} for row in sample["rows"]]}


@pytest.fixture
def send(api, onnx_file, worker):
    def send(sample, **fields):
        return api.upload("m", file=uploaded(onnx_file), sample=json.dumps(sample), **fields)

    return send


def test_an_edit_keeps_the_rows_and_the_answers_unless_it_is_meant_to_change_those(send, api):
    send(sample := sample_of("kept"))
    api("PATCH", "models/m/versions/1", {"config": {"batchifier": "stack"}})
    api("PATCH", "models/m/versions/1", {"config": {"runtime_options": {"threads": 1}}})
    assert api("DELETE", "models/m/versions/1").status_code == 204
    assert api("GET", "models/m/versions/2/sample").json() == sample
    assert api("GET", "models/m/versions/3").json()["sample"] == {"rows": 5, "answers": 0}
    assert StoredSample.objects.count() == 2
    api("DELETE", "models/m")
    assert StoredSample.objects.count() == 0


def test_another_example_is_a_change(send):
    samples = [sample_of(text) for text in ("may", "may", "june")]
    samples[1]["rows"][0]["answer"] = {MARKUP: "rounded otherwise"}
    assert [send(sample, if_changed=True).json()["version"] for sample in samples] == [1, 1, 2]


def test_a_failure_deletes_the_rows_and_only_the_full_version_gives_its_reason(send, api):
    send(sample_of("kept"))
    reason = "example, row 3, output 'y': expected kept, got lost"
    publish.mark_failed(ModelVersion.objects.get(), reason)
    public = ModelVersion.objects.get().error
    assert public.startswith("example, row 3, output 'y': the reason may quote training rows")
    assert api("GET", "models/m/versions/1").json()["error"] == reason
    assert StoredSample.objects.get().sample is None


def test_a_key_for_other_models_cannot_read_it(send, ready):
    send(sample_of("kept"))
    ready("other")
    assert Api("other", models=["other"])("GET", "models/m/versions/1/sample").status_code == 403


def test_its_text_stays_text_on_its_page(send, admin):
    send(sample_of(MARKUP))
    page = admin.client.get(f"/admin/registry/modelversion/{ModelVersion.objects.get().pk}/sample/")
    assert MARKUP not in page.text
    assert "&lt;img src=x&gt;" in page.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "sample.format: this server reads format 1"),
        ({"columns": []}, "sample.columns"),
        ({"rows": [{"position": 4, "cells": {}}]}, "row 4 does not have a cell for each column"),
    ],
)
def test_a_malformed_sample_is_refused(send, changes, message):
    reply = send(sample_of("kept") | changes)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    assert not ModelVersion.objects.exists()
