"""A real pipeline is optimized on a real worker, from the admin and from the client."""

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.ensemble import RandomForestClassifier

import batchline
from batchline.core.errors import BatchlineError
from tests.e2e.admin.test_layout import faults_of
from tests.workers.runtimes.frames import birds, imputing


def test_a_pipeline_becomes_a_faster_version_with_its_library_s_answers(page, stack, tmp_path):
    table, species = birds()
    model = imputing(RandomForestClassifier(10, random_state=0)).fit(table, species)
    rows = table.astype({"wing": object})
    rows.loc[2, "wing"] = "private"
    rows.to_csv(data := tmp_path / "birds.csv", index=False)
    with batchline.Client(stack.url, stack.manage_key) as client:
        client.register("optimized", model, example=table, params={"trees": 10})
        with pytest.raises(BatchlineError, match=r"no row fits the signature: see rows 1 \(wing"):
            client.optimize("optimized", data=rows[2:3])

        page.goto("/admin/registry/modelversion/?q=optimized@1")
        page.get_by_role("link", name="optimized@1").click()
        page.get_by_role("link", name="Optimize", exact=True).click()
        page.get_by_label("Data", exact=True).set_input_files(data)
        page.get_by_role("button", name="Optimize").click()
        panel = page.locator(".optimization")
        expect(panel.locator(".badge")).to_have_text("done", timeout=180_000)
        expect(panel.locator("tr", has_text="chosen")).to_contain_text("exact")
        expect(panel).to_contain_text("do not fit the signature: 3 (wing)")
        assert "private" not in page.content()
        assert faults_of(page) == []
        panel.get_by_role("link", name="optimized@2").click()
        expect(page.locator("#status")).to_have_text("ready")
        expect(panel).to_contain_text("Optimized from optimized@1")

        old, new = client.version("optimized@1"), client.version("optimized@2")
        for field in ("signature", "sample", "params"):
            assert new[field] == old[field]
        assert (old["aliases"], new["lineage"]["parent"]) == (["live"], "optimized@1")
        served = [result.outputs for result in client.predict("optimized@2", table)]
    assert [row["label"] for row in served] == model.predict(table).tolist()
    np.testing.assert_allclose(
        [row["probabilities"] for row in served], model.predict_proba(table), atol=1e-6
    )
