"""What a user reads when a value has the wrong type or is out of bounds."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
import pytest
from msgspec import Meta

from batchline.core.config.options import parse_options
from batchline.core.errors import InvalidConfig

HOW = "write it with no separator between thousands, as 1000 or 0.5"


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (int | None, "1,000", f"expected a whole number, got the text '1,000'; {HOW}"),
        (float, "0,5", f"expected a number, got the text '0,5'; {HOW}"),
        (int, "many", "expected a whole number, got the text 'many'"),
        (int, "7", "expected a whole number, got the text '7'"),
        (int, 1.5, "expected a whole number, got a number with a decimal point"),
        (str, 1.5, "expected text, got a number"),
        (bool, None, "expected true or false, got nothing"),
        (int | float | str | None, [], "expected a number or text, got a list"),
        (dict[str, int], True, "expected an object, got true or false"),
        (Annotated[float, Meta(gt=0)], 0, "expected a number above 0"),
        (Annotated[float, Meta(le=0.5)], 1, "expected a number of at most 0.5"),
        (Annotated[int, Meta(ge=1)], 0, "expected a whole number of at least 1"),
        (Annotated[str, Meta(min_length=1)], "", "it must not be empty"),
        (Annotated[str, Meta(max_length=2)], "abc", "expected at most 2 characters"),
        (Annotated[list[int], Meta(min_length=10)], [], "expected at least 10 entries"),
        (tuple[int, int], [1], "expected a list of 2 entries, got 1"),
        (Annotated[str, Meta(pattern="^a")], "b", "it has a character or a length that"),
        (Literal["a", "b"], "`int`", "'`int`' is not one of a, b"),
        (datetime, "May", "expected a date and time such as 2030-01-31T12:00:00Z"),
    ],
)
def test_a_refused_value_is_explained_without_the_names_of_types(kind, value, words):
    with pytest.raises(InvalidConfig) as refused:
        parse_options({"size": value}, msgspec.defstruct("Given", [("size", kind)]), "options")
    assert str(refused.value).startswith(f"options.size: {words}")
