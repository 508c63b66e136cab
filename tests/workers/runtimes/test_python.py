import gc
import re
import sys
from pathlib import Path

import pytest

from batchline.core.config.runtime_kinds import RUNTIME_KINDS
from batchline.core.config.version_config import read_yaml
from batchline.core.errors import BatchlineError, Forbidden
from tests.support.inspected import loaded
from tests.support.models import config, python_model, tensor, write_files

MODEL = """
    from batchline import Runtime

    class Model(Runtime):
        def predict(self, inputs):
            from .parts.factor import FACTOR
            return {"y": inputs["x"] * FACTOR}
"""


def test_versions_keep_their_own_modules_and_write_no_bytecode(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    versions = [
        loaded(
            write_files(tmp_path / f"{n}", {"model.py": MODEL, "parts/factor.py": f"FACTOR = {n}"}),
            config(),
        )
        for n in (2, 3)
    ]
    assert [version.run({"x": 5})[0]["y"] for version in versions] == [10, 15]
    assert not list(tmp_path.rglob("__pycache__"))
    gc.collect()
    assert not [name for name in sys.modules if name.endswith(".parts.factor")]


def test_untrusted_code_is_not_imported(tmp_path):
    write_files(tmp_path, {"model.py": "open(__file__ + '.ran', 'w')"})
    with pytest.raises(Forbidden, match="--trust-code"):
        loaded(tmp_path, config(), trusted=False)
    assert not (tmp_path / "model.py.ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from batchline import Runtime", "one subclass of batchline.Runtime, found none"),
        (MODEL + MODEL.replace("Model", "Other"), "found Model, Other"),
        ("import batchline\nclass A(batchline.Runtime): pass", "A must define predict"),
        ("import helper", r"relatively: from \. import helper"),
        ("x = 1\n1 / 0", "model.py, line 2: loading failed: ZeroDivisionError"),
        ("def (", r"SyntaxError.*model.py, line 1"),
        ("raise SystemExit(3)", "exited with status 3"),
    ],
)
def test_unusable_model_py_says_why(tmp_path, source, message):
    with pytest.raises(BatchlineError, match=message):
        loaded(write_files(tmp_path, {"model.py": source, "helper.py": ""}), config())


def test_signature_is_inferred_from_examples(tmp_path):
    python_model(tmp_path, 'return {"y": x * 2, "sum": x.sum(1), "word": list(inputs["word"])}')
    with pytest.raises(BatchlineError, match=r"declare it.*or give an example"):
        loaded(tmp_path)
    rows = [{"x": [1, 2], "word": "a"}, {"x": [0.5], "word": "b"}]
    signature = loaded(tmp_path, {"examples": [{"inputs": row} for row in rows]}).config.signature
    assert [(s.name, s.datatype, s.shape) for s in signature.inputs + signature.outputs] == [
        ("x", "FP64", (-1,)),
        ("word", "STRING", ()),
        ("y", "FP64", (-1,)),
        ("sum", "FP64", ()),
        ("word", "STRING", ()),
    ]


def test_outputs_are_inferred_from_declared_inputs(tmp_path):
    python_model(tmp_path, 'return {"y": np.stack([x, x], -1)}')
    version = loaded(tmp_path, {"signature": {"inputs": [tensor("x", "INT32", [-1])]}})
    assert str(version.config.signature.outputs[0]) == "INT32 of shape [-1, 2]"


def test_predict_with_parameters_takes_any_unless_some_are_declared(tmp_path):
    python_model(tmp_path, parameters=True)
    assert loaded(tmp_path, config()).version.signature.any_parameters
    declared = config()
    declared["signature"]["parameters"] = [{"name": "k", "type": "integer"}]
    assert not loaded(tmp_path, declared).version.signature.any_parameters


def test_a_missing_framework_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    monkeypatch.delitem(sys.modules, "workers.runtimes.tabular.xgboost", raising=False)
    with pytest.raises(BatchlineError, match=r"ModuleNotFoundError: .*xgboost"):
        loaded(write_files(tmp_path, {"model.ubj": b""}))


def test_the_how_to_works_as_written(tmp_path):
    page = (Path(__file__).parents[3] / "docs/howto/python-model.md").read_text()
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)))
    write_files(tmp_path, {"model.py": blocks["python"], "weights.txt": "1 2 3"})
    version = loaded(tmp_path, read_yaml(blocks["yaml"], "config"))
    assert version.run({"x": [1, 0, 1]})[0]["score"] == 4


def test_the_reference_names_every_runtime_and_option():
    docs = Path(__file__).parents[3] / "docs"
    pages = "".join(page.read_text() for page in docs.rglob("*.md"))
    for name, kind in RUNTIME_KINDS.items():
        assert f"| `{name}` |" in (docs / "reference/runtimes.md").read_text()
        if name != "remote":
            assert [key for key in kind.options.__struct_fields__ if f"`{key}`" not in pages] == []
