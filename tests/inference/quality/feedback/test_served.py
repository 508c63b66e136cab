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
    with (
        batchline.Client(stack.url, stack.key) as caller,
        batchline.Client(stack.url, stack.manage_key) as manager,
    ):
        results = caller.predict("fed", [{"x": x} for x in (1.0, 2.0, 3.0)])
        frame = pd.DataFrame({"request_id": results.id, "id": [0, 1, 2], "label": [9, 5, None]})
        reply = caller.feedback("fed", frame)
        assert [item["status"] for item in reply["items"]] == ["ok", "ok", "error"]
        caller.feedback("fed@1", [{"request_id": results.id, "id": "0", "label": np.float32(2)}])
        (path := tmp_path / "late.csv").write_text(f"request_id;id;y\n{results.id};2;6,5\n")
        with pytest.raises(BadRequest, match="no column 'label'"):
            caller.feedback_file("fed", path)
        assert caller.feedback_file("fed", path, label="y")["accepted"] == 1
        stack.up.wait_until(
            lambda: manager.quality("fed")["labels"]["matched"] == 3, "the items are logged"
        )
        assert manager.quality("fed", refresh=False)["versions"][0]["metrics"]["mae"] == 0.5
    path.write_text(f"request_id,id,label\n{results.id},2,8\nmine,1,1\n")
    sent = stack.cli("feedback", "fed", path, check=False)
    assert sent.returncode == 1
    assert "row 2: request_id" in sent.stderr
    assert (
        json.loads(stack.cli("quality", "fed", "--json").stdout)["versions"][0]["metrics"]["mae"]
        == 1
    )
    assert (
        "1        all         3       3         3          0       1 "
        in stack.cli("quality", "fed").stdout
    )
