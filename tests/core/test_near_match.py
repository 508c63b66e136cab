import pytest

from batchline.core.near_match import near_match

KNOWN = ["rate", "discount", "top_k", "top_p", "lag_1", "min_price", "temperature"]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("Rate", "rate"),
        ("rates", "rate"),
        ("rtae", "rate"),
        ("topK", "top_k"),
        ("top-p", "top_p"),
        ("discount_pct", "discount"),
        ("Discount (%)", "discount"),
        ("discont", "discount"),
        ("temparature", "temperature"),
        ("price", "min_price"),
    ],
)
def test_a_name_that_was_probably_meant_is_found(name, meant):
    assert near_match(name, KNOWN) == meant


@pytest.mark.parametrize(
    "name", ["date", "crate", "lag_2", "max_price", "count", "priority", "", "%"]
)
def test_an_unrelated_name_is_near_to_none(name):
    assert near_match(name, KNOWN) is None
