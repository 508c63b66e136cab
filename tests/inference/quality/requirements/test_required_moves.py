"""Tests requirements on a real installation. Each version computes y = factor * x."""

import pytest

import batchline
from batchline.core.errors import Conflict
from tests.support.models import scale_onnx

PAGE = """
from django.contrib.auth.models import User
from django.test import Client
from registry.models import Alias
client = Client(SERVER_NAME="localhost")
client.force_login(User.objects.create_superuser("required"))
alias = Alias.objects.get(model__name="required", name="live")
print(client.get(f"/admin/registry/alias/{alias.pk}/promote/?version=2").text)
"""


def test_only_a_version_that_meets_the_requirement_gets_the_alias_s_callers(stack, tmp_path):
    for factor in (2.5, 4, 2):
        stack.register("required", scale_onnx(tmp_path / str(factor), factor))
    (file := tmp_path / "holdout.csv").write_text("x,truth\n1,2\n2,4\n3,6\n")
    with batchline.Client(stack.url, stack.manage_key) as client:
        client.set_challenger("required", "live", "canary", 2)
        options = "--dataset", file, "--label", "truth", "--metric", "mae", "--max-drop", 0.5
        said = stack.cli("alias", "require", "required", "live", *options).stderr
        assert "required@1 has mae 1\n" in said

        # The canary that ran already is judged too.
        reason = "mae on holdout is 4 for version 2 and 1 for version 1, which is 3 worse"
        stack.up.wait_until(lambda: reason in client.moves("required")[0]["reason"], "it ends")
        with pytest.raises(Conflict, match=f"was not moved to version 2: {reason}"):
            client.set_alias("required", "live", 2)

        found = client.check_alias("required", "live", 2)
        mae = found["datasets"][0]["metrics"][0]
        assert (found["status"], mae["difference"], mae["interval"]) == ("failed", 3, [1.5, 4.5])
        page = stack.python(PAGE)
        assert reason in page
        assert "+1.5 to +4.5" in page

        assert client.set_alias("required", "live", 3)["status"] == "done"
        assert client.roll_back("required", "live")["version"] == 1
        assert sorted(each["version"] for each in client.evaluations("required")) == [1, 2, 3]
