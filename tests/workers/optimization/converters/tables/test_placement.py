"""Where a converted model of a table runs, and on which packages."""

from tests.support.inspected import pending
from workers.environments.needs import needs
from workers.lifecycle.instances import may_share_process


def test_a_model_that_is_converted_whole_shares_the_workers_process():
    version = pending({"runtime": "onnx-table"})
    assert may_share_process(version, "cpu", first=True)
    packages = " ".join(needs(version.config, "onnx-table", "model.table"))
    assert ("onnxruntime" in packages, "pandas" in packages) == (True, False)


def test_one_that_keeps_its_library_needs_onnx_runtime_too():
    plain, converted = (pending({"runtime_options": o}) for o in ({}, {"converted": "model.table"}))
    added = {*needs(converted.config, "sklearn", "m.pkl")} - {
        *needs(plain.config, "sklearn", "m.pkl")
    }
    assert added == {"onnxruntime>=1.21"}
