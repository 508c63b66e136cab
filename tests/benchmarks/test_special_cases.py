import pytest

from benchmarks import stacks
from benchmarks.special_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_each_edit_finds_its_one_place_and_leaves_valid_python(name):
    file, old, new = CASES[name].edit
    text = (stacks.ROOT / file).read_text()
    assert text.count(old) == 1
    compile(text.replace(old, new), file, "exec")
