import pytest

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.tensors import Misfit

K = ParameterSpec("k", "integer")


def test_a_whole_float_is_an_integer():
    assert repr(K.check(2.0)) == "2"


@pytest.mark.parametrize("value", [2.5, 1e300, float("inf"), float("nan"), True, "2"])
def test_nothing_else_is_taken_for_an_integer(value):
    with pytest.raises(Misfit):
        K.check(value)
