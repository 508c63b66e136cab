from playwright.sync_api import expect

import batchline
from tests.support.models import linear_onnx


def test_versions_are_sorted_ticked_and_compared(page, stack, tmp_path):
    with batchline.Client(stack.url, stack.manage_key) as client:
        for auc, depth in ((0.93, 4), (0.87, 12)):
            params = {"max_depth": depth, "criterion": "gini", "class_weight": None}
            metrics = {"auc": auc, "log_loss": 1 / depth}
            client.register("ranked", linear_onnx(tmp_path), metrics=metrics, params=params)
        page.goto("/admin/registry/registeredmodel/?q=ranked")
        page.get_by_role("link", name="ranked", exact=True).click()
        page.get_by_role("link", name="auc", exact=True).click()
        expect(page.locator("#versions tbody a")).to_have_text(["Version 1", "Version 2"])
        page.get_by_label("Compare version 1").check()
        # The rows change places under the tick.
        client.edit_version("ranked@2", metrics={"auc": 0.99})
    expect(page.locator("#versions tbody a")).to_have_text(["Version 2", "Version 1"])
    expect(page.get_by_label("Compare version 2")).not_to_be_checked()
    page.get_by_label("Compare version 2").check()
    page.get_by_role("button", name="Compare the ticked versions").click()
    row = page.locator("#side-by-side tr.differs", has_text="auc")
    expect(row.locator("td")).to_have_text(["0.99", "0.93"])
    page.get_by_role("link", name="Version 2", exact=True).click()
