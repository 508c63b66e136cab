"""A pinned pipeline on a real worker: nothing that one person does changes its answers."""

from tests.inference.pipelines.graphs import step
from tests.inference.pipelines.served import (
    add_model,
    add_pipeline,
    manage,
    outcomes,
    ready,
    settled,
)
from tests.support.models import scale_onnx
from tests.support.probe import finished

APPROVER = "key create pins --scope manage --owner second-person --may-approve"


def test_only_an_approved_version_changes_the_answers(stack, tmp_path):
    """Version N of the step multiplies by N."""
    step_, inner, chain = "models/pin-step", "models/pin-inner", "models/pin-chain"
    approver = stack.python(f"from batchline.cli import main; main({APPROVER.split()})").strip()

    def do(status, method, path, **body):
        reply = manage(stack, method, path, **body)
        assert reply.status_code == status, reply.text
        return reply

    def approve(asked):
        path = f"/api/v1/{chain}/moves/{asked.json()['id']}/approve"
        assert stack.http.post(path, headers=stack.manage_headers).status_code == 403
        assert stack.http.post(path, headers={"Authorization": f"Bearer {approver}"}).is_success

    def factor():
        live = outcomes(stack.predict("pin-chain", {"x": 1}))[0]["y"]
        items = {"items": [{"inputs": {"x": 1}}]}
        stored = stack.http.post(f"/api/v1/{chain}/requests", json=items).headers["Location"]
        assert finished(stack, stored) == [live]
        return live

    def renew():
        return settled(stack, do(202, "PATCH", f"{chain}/versions/1", new_version=True))["version"]

    for number in (1, 2, 3):
        ready(stack, add_model(stack, "pin-step", scale_onnx(tmp_path / str(number), number)))
    add_pipeline(stack, "pin-inner", [step("pin-step")], "pin-step")
    add_pipeline(stack, "pin-chain", [step("pin-inner")], "pin-inner")
    do(200, "POST", f"{chain}/aliases/live/protect")
    approve(do(202, "PUT", f"{chain}/aliases/live/canary", version=renew(), percent=100))
    do(200, "PUT", f"{step_}/aliases/live", version=2)
    assert factor() == 2

    do(200, "POST", f"{chain}/aliases/live/pin")
    do(200, "PUT", f"{step_}/aliases/live", version=3)
    assert factor() == 2
    do(204, "DELETE", f"{chain}/aliases/live/canary")
    do(200, "PUT", f"{step_}/aliases/live/canary", version=1, percent=100)
    do(200, "PUT", f"{step_}/aliases/live/shadow", version=2, percent=100)
    # An edit that could change answers makes another version.
    settled(stack, do(202, "PATCH", f"{step_}/versions/2", config={"batchifier": "none"}))
    do(409, "PATCH", inner, add_other_names=["pin-step"])
    add_pipeline(stack, "pin-inner", [step("s", model="pin-step@3")], "s")
    do(200, "PUT", f"{inner}/aliases/live", version=2)
    for needed in (f"{step_}/versions/2", step_, f"{inner}/versions/1", f"{chain}/aliases/live"):
        do(409, "DELETE", needed)
    do(202, "POST", f"{chain}/aliases/live/unprotect")
    assert factor() == 2

    asked = do(202, "PUT", f"{chain}/aliases/live", version=renew())
    do(200, "PUT", f"{inner}/aliases/live", version=1)
    approve(asked)
    assert factor() == 3
    do(200, "POST", f"{chain}/aliases/live/rollback")
    assert factor() == 2
