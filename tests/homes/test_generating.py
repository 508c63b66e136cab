"""Generating versions from before tools gain them, and what was built on those goes on working."""

import json
from importlib import import_module

import msgspec
import pytest
from django.apps import apps

from batchline.core.data.generation import Piece, generating_signature
from batchline.core.pipelines.manifest import read_manifest
from batchline.core.pipelines.plan import complete
from batchline.store.results.token_streams import Streamed
from inference.models import Job
from registry.models import Alias, ModelVersion, RegisteredModel
from registry.versions.pipelines import plan_of
from registry.versions.resolve import resolve

RELEASED = {
    "prompt", "messages", "text", "finish_reason", "prompt_tokens", "generated_tokens", "token_ids",
    "tokens", "logprobs", "top_tokens", "top_logprobs", "max_new_tokens", "temperature", "top_k",
    "top_p", "repetition_penalty", "seed", "stop", "ignore_eos",
}  # fmt: skip
REMOTE = generating_signature(True, ("logprobs", "top_logprobs"))


def earlier(signature, names=RELEASED):
    data = msgspec.json.decode(msgspec.json.encode(signature))
    return {kind: [spec for spec in specs if spec["name"] in names] for kind, specs in data.items()}


def store(name, runtime, signature, **findings):
    row = ModelVersion.objects.create(
        model=RegisteredModel.objects.create(name=name),
        number=1,
        status="ready",
        config_json=json.dumps({"runtime": runtime, "signature": signature}),
        findings_json=json.dumps({"caller_signature": signature, **findings}),
    )
    Alias.objects.create(model=row.model, name="live", version=row)
    return row


def store_pipeline(name, spec):
    manifest = json.dumps({"kind": "Pipeline", "metadata": {"name": name}, "spec": spec})
    row = store(name, "pipeline", {})
    graph, _ = read_manifest(manifest.encode(), name)
    version = complete(row.snapshot(), graph, (), lambda _, ref: resolve(ref))
    row.config, row.inspection = version.config, version.inspection
    row.save()
    return row


def upgrade():
    import_module("registry.migrations.0014_tools_and_schemas").upgrade(apps, None)
    import_module("inference.migrations.0004_job_outputs").pin_outputs(apps, None)


@pytest.mark.parametrize(
    ("runtime", "signature", "names", "findings"),
    [
        ("transformers", generating_signature(True), RELEASED, {"rolling": True}),
        ("transformers", generating_signature(False), RELEASED | {"min_p"}, {}),
        ("remote", REMOTE, RELEASED, {"rolling": True}),
        ("remote", REMOTE, RELEASED | {"min_p", "reasoning"}, {"rolling": True}),
    ],
)
def test_version_gets_the_signature_of_a_new_one(db, runtime, signature, names, findings):
    row = store("chat", runtime, earlier(signature, names), **findings)
    upgrade()
    row.refresh_from_db()
    for now in (row.config.signature, row.inspection.caller_signature):
        assert (now.inputs, now.outputs) == (signature.inputs, signature.outputs)
        assert set(now.parameters) == set(signature.parameters)


def test_own_code_with_such_outputs_is_left_alone(db):
    row = store("own", "python", earlier(REMOTE))
    upgrade()
    assert ModelVersion.objects.get().findings_json == row.findings_json


def test_pipeline_keeps_names_that_its_step_has_gained_and_a_new_one_sees_them(db):
    def text(*names):
        return [{"name": name, "datatype": "STRING", "shape": []} for name in names]

    store("chat", "remote", earlier(REMOTE), rolling=True)
    store("judge", "python", {"inputs": text("conversation"), "outputs": text("reasoning")})
    both = {"steps": [{"name": "chat"}, {"name": "judge"}], "output": {"steps": ["chat", "judge"]}}
    old = store_pipeline("old", both)
    before = plan_of(old.snapshot())
    upgrade()
    old.refresh_from_db()
    assert plan_of(old.snapshot()).joins == before.joins
    new = store_pipeline("new", {"steps": [{"name": "chat"}], "output": {"steps": ["chat"]}})
    assert "tool_calls" in [spec.name for spec in new.config.signature.outputs]
    assert new.config.signature.inputs[-1].json


def test_job_keeps_its_columns(db):
    store("chat", "remote", earlier(REMOTE), rolling=True)
    job = Job.objects.create(model_name="chat", version_number=1, options_json='{"format":"csv"}')
    upgrade()
    job.refresh_from_db()
    assert job.options.outputs == ("text", "finish_reason", "prompt_tokens", "generated_tokens")


def test_piece_of_a_released_stream_is_read():
    stored = msgspec.msgpack.encode([1, 0, ["a", None, 97, "a", None, []]])
    assert msgspec.msgpack.decode(stored, type=Streamed).piece == Piece("a", None, 97, "a")
