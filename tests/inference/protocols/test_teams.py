"""Every inference route keeps a team's model from other keys, from the moment that it moves."""

from types import SimpleNamespace

import numpy as np
import pytest

from batchline.codecs.oip.schema import SCHEMA
from inference.urls import ROUTES
from tests.inference.protocols.test_grpc import Code, Stub, failure
from tests.support import wire
from tests.support.urls import path_matching

MODEL = "wire-linear"
# Any other parameter of a path names the model.
PARTS = {"id": "1", "pool": "default"}
ITEM = {"items": [{"inputs": {"x": [1, 2, 3, 4]}}]}
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
# What each route needs before it looks for its model.
BODIES = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": {"input": "a"},
    "/v1/embeddings": {"input": "a"},
    **{f"{at}/rerank": {"query": "a", "documents": ["b"]} for at in ("", "/v1", "/v2")},
    **{
        f"/api/v1/models/{MODEL}/{to}": ITEM for to in ("predict", "validate", "requests", "stream")
    },
    f"/v2/models/{MODEL}/infer": {"inputs": [TENSOR]},
    f"/v2/models/{MODEL}/generate": {"text_input": "a"},
    f"/v1/models/{MODEL}:predict": {"instances": [[1, 2, 3, 4]]},
    **{f"/tei/{MODEL}{to}": {"inputs": "a"} for to in ("", "/embed", "/tokenize")},
    f"/tei/{MODEL}/rerank": {"query": "a", "texts": ["b"]},
    f"/predictions/{MODEL}": {"inputs": "a"},
}
_SET_UP = """
from registry.auth.keys import create_key
from registry.teams.teams import create_team
for team in ("wire-owner", "wire-other"):
    print(create_key(team, team=create_team(team).name)[1])
print(create_key("wire-root", scope="manage", all_teams=True)[1])
"""
# The other tests' manage key needs an installation with no team.
_CLEAN_UP = """
from registry.models import ApiKey, RegisteredModel, Team
RegisteredModel.objects.filter(name="wire-piped").delete()
RegisteredModel.objects.update(team=None)
ApiKey.objects.filter(name__in=["wire-owner", "wire-other", "wire-root"]).delete()
Team.objects.all().delete()
"""


@pytest.fixture(scope="module")
def keys(stack, served):
    owner, other, root = stack.python(_SET_UP).split()

    def edit(**changes):
        path = f"/api/v1/models/{MODEL}"
        stack.http.patch(path, json=changes, headers=bearer(root)).raise_for_status()

    yield SimpleNamespace(owner=owner, other=other, edit=edit)
    stack.python(_CLEAN_UP)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def predict(served, key, model=MODEL, **fields):
    path = f"/api/v1/models/{model}/predict"
    return served.http.post(path, json=ITEM | fields, headers=bearer(key))


def test_a_move_holds_at_once_for_keys_that_are_cached(served, keys):
    callers = (keys.owner, keys.other, served.key)
    for team, statuses in (("", [200, 200, 200]), ("wire-owner", [200, 403, 403])) * 2:
        keys.edit(team=team)
        assert [predict(served, key).status_code for key in callers] == statuses


def test_no_route_serves_or_lists_it(served, keys):
    keys.edit(team="wire-owner")
    listed, refused = set(), set()
    for route in ROUTES:
        path = path_matching(route.pattern, lambda name, _: PARTS.get(name, MODEL))
        body = BODIES.get(path, {})
        body = body | {"model": MODEL} if body and MODEL not in path else body
        options = {"json": body} if route.method == "POST" else {}
        ours, theirs = (
            served.http.request(route.method, path or "/", headers=bearer(key), **options)
            for key in (keys.owner, keys.other)
        )
        if theirs.status_code == 403:
            refused.add(path)
            assert ours.status_code != 403, path
        elif MODEL in path:
            # It was refused before the model was looked for.
            assert theirs.status_code in (400, 422, 501), path
            assert theirs.text == ours.text, path
        else:
            assert MODEL not in theirs.text, path
            listed |= {path} if MODEL in ours.text else set()
    assert listed >= {"/metrics", "/api/v1/status", "/v1/models", "/v2/repository/index"}
    assert refused >= {*BODIES, f"/v2/models/{MODEL}"}


def test_nor_does_grpc(served, keys):
    keys.edit(team="wire-owner")
    infer = wire.v2_grpc({"x": np.ones((1, 4), np.float32)}, model_name=MODEL)
    named = SCHEMA.ModelMetadataRequest(name=MODEL)
    calls = dict.fromkeys(["ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"], named)
    ours, theirs = Stub(served.grpc, keys.owner), Stub(served.grpc, keys.other)
    with ours.channel, theirs.channel:
        for method, request in (calls | {"ModelInfer": infer}).items():
            ours.call(method, request)
            assert failure(theirs.call, method, request)[0] == Code.PERMISSION_DENIED
        assert MODEL in str(ours.call("RepositoryIndex"))
        assert MODEL not in str(theirs.call("RepositoryIndex"))


def test_a_pipeline_calls_it_only_while_it_is_shared(stack, served, keys, tmp_path):
    keys.edit(team="wire-owner", shared_with=["wire-other"])
    file = tmp_path / "pipeline.yaml"
    file.write_text(
        f"kind: Pipeline\nspec: {{steps: [{{name: {MODEL}}}], output: {{steps: [{MODEL}]}}}}"
    )
    arguments = ["register", "wire-piped", str(file), "--team", "wire-other"]
    stack.python(f"from batchline.cli import main; main({arguments!r})")
    answer = predict(served, keys.other, "wire-piped").json()["results"]
    assert answer == predict(served, keys.owner).json()["results"]
    assert predict(served, keys.other, "wire-piped", trace=True).status_code == 403
    keys.edit(shared_with=[])
    assert predict(served, keys.other, "wire-piped").status_code == 409
