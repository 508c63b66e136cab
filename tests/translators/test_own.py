import subprocess
import sys

import msgspec
import pytest

from batchline.core.config.version_config import Choice
from batchline.core.errors import InvalidConfig
from batchline.translators import check_translator, option_types, translator_is_code
from tests.support.executors import executor_for, run, specs

OWN = """
import batchline

class Letters(batchline.Translator):
    class Options(batchline.Options, frozen=True):
        letter: str = "a"

    def load(self, path, model):
        also = batchline.ParameterSpec("also", "strings", [])
        return batchline.Signature((batchline.TensorSpec("word", "STRING", ()),), model.outputs, (also,))

    def preprocess(self, item):
        letters = item.parameters["also"]
        letters.append(self.options.letter)
        return {"x": sum(item.inputs["word"].item().count(letter) for letter in letters)}
"""  # noqa: E501


def doubled(name, folder=None, **options):
    return executor_for(
        lambda inputs: {"y": inputs["x"] * 2},
        specs(x=("INT64",)),
        specs(y=("INT64",)),
        folder=folder,
        translator={"name": name, "options": options},
    )


def test_shipped_translator_has_options_and_its_parameters_never_leak(tmp_path):
    (tmp_path / "translator.py").write_text(OWN)
    executor = doubled("python", tmp_path, letter="n")
    results = run(executor, *[{"word": "banana"}] * 3, parameters=[{}, {"also": ["b"]}, {}])
    assert results == [{"y": 4}, {"y": 6}, {"y": 4}]
    assert len(executor.runtime.calls) == 1
    assert translator_is_code(Choice("python"))
    with pytest.raises(InvalidConfig, match="unknown key `leter`"):
        doubled("python", tmp_path, leter="n")


def test_installed_translator_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "letters_plugin.py").write_text(OWN)
    info = tmp_path / "letters-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: letters\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[batchline.translators]\nletters = letters_plugin:Letters\nbroken = not_there:Nothing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert run(doubled("letters"), {"word": "banana"}) == [{"y": 6}]
    assert not translator_is_code(Choice("letters"))
    assert option_types()["letters"].__struct_fields__ == ("letter",)
    with pytest.raises(InvalidConfig, match=r"translator\.options\.letter: expected text"):
        check_translator(Choice("letters", {"letter": 1}))
    with pytest.raises(InvalidConfig, match="not_there:Nothing does not import"):
        check_translator(Choice("broken"))


def test_unknown_names_and_options_are_refused_when_saved():
    with pytest.raises(InvalidConfig, match="unknown translator 'imag'; expected raw, image,"):
        check_translator(Choice("imag"))
    with pytest.raises(InvalidConfig, match="unknown key `topk`"):
        check_translator(Choice("image-classification", {"topk": 1}))


def test_checking_options_imports_neither_pillow_nor_a_tokenizer():
    code = "import sys, batchline.translators as t; t.option_types(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PIL", "tokenizers", "django"} & set(loaded)


def test_every_option_is_described_and_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/translators.md").read_text()
    for name, kind in option_types().items():
        assert f"`{name}`" in page
        for field in msgspec.inspect.type_info(kind).fields:
            assert field.type.extra_json_schema["description"]
            assert f"`{field.name}`" in page
