"""Feedback on what a real server has answered."""

import json

import numpy as np
import pandas as pd
import pytest

import batchline
from batchline.core.errors import BadRequest
from tests.support.models import scale_onnx


def test_labels_from_the_client_and_from_files_give_a_versions_metrics(stack, tmp_path):
    stack.register("fed", scale_onnx(tmp_path / "model"), {"log": {}})
    items = [{"inputs": {"x": 1.0}}, {"inputs": {"x": 2.0}}, {"id": 77, "inputs": {"x": 3.0}}]
    path = tmp_path / "late.csv"
    with (
        batchline.Client(stack.url, stack.key) as caller,
        batchline.Client(stack.url, stack.manage_key) as manager,
    ):
        results = list(caller.map("fed", items, items_per_request=1))
        frame = pd.DataFrame([{"request_id": r.request_id, "id": r.item_id} for r in results])
        reply = caller.feedback("fed", frame.assign(label=[9, 5, None]))
        assert [item["status"] for item in reply["items"]] == ["ok", "ok", "error"]
        caller.feedback("fed@1", [{"request_id": results[0].request_id, "label": np.float32(2)}])
        path.write_text("id;y\n77;6,5\n")
        assert caller.feedback_file("fed", path, label="y")["accepted"] == 1
        with pytest.raises(BadRequest, match="decimal"):
            caller.feedback_file("fed", path, decimal="x")
        stack.up.wait_until(
            lambda: manager.quality("fed")["labels"]["matched"] == 4, "the items are logged"
        )
        assert manager.quality("fed", refresh=False)["versions"][0]["metrics"]["mae"] == 0.5

    path.write_text(f"request_id,id,label\n{results[2].request_id},77,8\nmine,1,1\n")
    sent = stack.cli("feedback", "fed", path, check=False)
    assert sent.returncode == 1
    assert "row 2: request_id" in sent.stderr
    (version,) = json.loads(stack.cli("quality", "fed", "--json").stdout)["versions"]
    assert version["metrics"]["mae"] == 1
    remote = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    shown = " ".join(stack.cli("quality", "fed", env=remote).stdout.split())
    assert "FAILED MAE RMSE R2" in shown
    assert "1 all 3 3 3 0 1 " in shown
