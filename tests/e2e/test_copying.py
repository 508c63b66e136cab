"""`export` and `apply` with real workers, through the management API and on a home."""

import json
import shutil

import pytest

import batchline
from tests.support.models import config, python_model, scale_onnx, write_files

NOTHING = "Nothing to change: the installation matches the file.\n"
MINILM = "hf:Xenova/all-MiniLM-L6-v2"


def remote(stack, key=None):
    return {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": key or stack.manage_key}


def chain(first, second):
    return f"""
    spec:
      steps:
        - {{name: a, model: {first}}}
        - {{name: b, model: {second}, inputs: [a], tensorMap: {{a.outputs.y: x}}}}
      output: {{steps: [b]}}
    """


def answer(stack, ref, **inputs):
    reply = stack.predict(ref, inputs)
    assert reply.status_code == 200, reply.text
    return reply.json()["results"][0]["outputs"]


def test_a_pipeline_is_restored_from_its_export_under_other_numbers(stack, tmp_path):
    manifest = write_files(tmp_path / "chain", {"p.yaml": chain("copied@1", "copied")})
    with batchline.Client(stack.url, stack.manage_key) as client:
        client.register("copied", scale_onnx(tmp_path / "2", 2))
        client.register("copied", scale_onnx(tmp_path / "5", 5), alias="live")
        client.register("copied-chain", manifest)
        stack.cli("export", "-o", tmp_path / "out", "copied-chain", env=remote(stack))
        client.delete_model("copied-chain")
        client.delete_model("copied")
        stack.cli("apply", tmp_path / "out", env=remote(stack))
        assert client.version("copied-chain")["lineage"]["steps"] == ["copied@4", "copied"]
    assert answer(stack, "copied-chain", x=1) == {"y": 10}
    assert stack.cli("apply", tmp_path / "out", env=remote(stack)).stdout == NOTHING


@pytest.mark.heavy
def test_models_of_every_kind_go_from_staging_to_production(make_stack, tmp_path):
    from tests.support.real_tables import penguins
    from tests.support.table_models import fitted

    staging, production = (make_stack(BATCHLINE_ALLOW_CODE=1) for _ in range(2))
    table = penguins()
    labels = table.pop("species")
    forest = fitted("scikit-learn", table, labels)
    holdout = tmp_path / "holdout.csv"
    forest.table.assign(species=labels).to_csv(holdout, index=False)
    add_one = python_model(tmp_path / "code", 'return {"y": x + 1}')
    with batchline.Client(staging.url, staging.manage_key) as client:
        client.register("scale", scale_onnx(tmp_path / "2", 2))
        client.register("scale", scale_onnx(tmp_path / "3", 3), alias="live", tags={"by": "ann"})
        client.register("add", add_one, config=config(), trust_code=True)
        client.register("chain", write_files(tmp_path / "p", {"p.yaml": chain("scale@1", "add")}))
        client.register("penguins", forest.model, example=forest.table)
        optimized = client.optimize("penguins")["version"]
        client.set_alias("penguins", "live", optimized)
        client.require("penguins", "live", holdout, label="species", metric="accuracy", min=0.9)
        client.protect("penguins", "live")
    translator = {"name": "text-embedding", "options": {"pooling": "mean"}}
    embed = {"source": MINILM, "config": {"translator": translator}}
    spec = {"models": {"embed": {"versions": {"main": embed}, "aliases": {"live": "main"}}}}
    repo = write_files(tmp_path / "repo", {"batchline.yaml": json.dumps(spec)})
    staging.cli("apply", repo, env=remote(staging))
    assert staging.cli("apply", repo).stdout == NOTHING
    # Production has other versions under the same numbers, and a protected alias.
    production.register("scale", scale_onnx(tmp_path / "7", 7))
    production.cli("alias", "protect", "scale", "live")

    out = tmp_path / "out"
    staging.cli("export", "-o", out, "--with-samples", env=remote(staging))
    assert staging.cli("apply", out).stdout == NOTHING
    refused = production.cli("apply", out, "--trust-code", check=False, env=remote(production))
    assert "lacks the data set" in refused.stderr
    (out / "penguins/datasets").mkdir()
    shutil.copy(holdout, out / "penguins/datasets")
    asked = production.cli("apply", out, "--trust-code", check=False, env=remote(production))
    assert asked.returncode == 3, asked.stderr
    assert answer(production, "scale", x=1) == {"y": 7}
    create = ("key", "create", "bob", "--scope", "manage", "--owner", "bob", "--may-approve")
    with batchline.Client(production.url, production.cli(*create).stdout.strip()) as bob:
        [move] = bob.moves("scale", status="awaiting")
        bob.decide("scale", move["id"], "approve")
        copy = bob.version("penguins")
    assert production.cli("apply", out).stdout == NOTHING

    assert (copy["version"], copy["tags"]) == (1, {"optimized": "exact"})
    assert copy["sample"]["rows"] > 0
    assert copy["metrics"]["holdout/accuracy"] > 0.9
    assert answer(production, "scale", x=1) == {"y": 3}
    assert answer(production, "chain", x=1) == {"y": 3}
    assert answer(production, "embed", text="A cat.") == answer(staging, "embed", text="A cat.")
    rows = json.loads(forest.table[::20].to_json(orient="records"))
    with batchline.Client(production.url, production.key) as client:
        found = client.predict("penguins", rows)
    assert [each.outputs["label"] for each in found] == list(
        forest.model.predict(forest.table[::20])
    )
