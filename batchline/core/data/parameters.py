"""Declares and checks an item's parameters."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import force_setattr

from batchline.core.config.options import Options, explain
from batchline.core.data import json_text
from batchline.core.data.tensors import Misfit

Parameters = dict[str, Any]

MAX_JSON_CHARACTERS = 2**19

_TYPES: dict[str, Any] = {
    "boolean": bool,
    "integer": Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
    "number": float,
    "string": str,
    "strings": list[str],
}


class ParameterSpec(Options, frozen=True):
    """Declares one parameter that an item may carry. With no default, it is absent unless sent.

    A `json` parameter takes a list or an object, or a text that holds one. The model gets the text.
    """

    name: str
    type: Literal["boolean", "integer", "number", "string", "strings", "json"]
    default: Any = None
    min: int | float | None = None
    max: int | float | None = None
    choices: tuple[str, ...] = ()
    description: str = ""

    def __post_init__(self) -> None:
        if self.type not in ("integer", "number") and (self.min, self.max) != (None, None):
            raise ValueError(f"parameter {self.name}: only numbers have a min and a max")
        if self.default is not None:
            # A default of 1 must equal a caller's 1.0, or their items could not share a batch.
            force_setattr(self, "default", self.check(self.default))

    def check(self, value: object) -> Any:
        """Return the value as this parameter's type. Raise Misfit if it does not fit."""
        if self.type == "json":
            text = value if isinstance(value, str) else json_text.to_text(value)
            if not isinstance(json_text.from_text(text, MAX_JSON_CHARACTERS), dict | list):
                raise Misfit("expected a list or an object")
            return text
        if self.type == "integer" and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            typed = msgspec.convert(value, _TYPES[self.type])
        except msgspec.ValidationError as error:
            raise Misfit(explain(error)[0]) from error
        if self.min is not None and not typed >= self.min:
            raise Misfit(f"{typed} is below the minimum, {self.min}")
        if self.max is not None and not typed <= self.max:
            raise Misfit(f"{typed} is above the maximum, {self.max}")
        if self.choices and typed not in self.choices:
            raise Misfit(f"expected one of {', '.join(self.choices)}")
        return typed


def parameters_key(parameters: Parameters) -> bytes:
    """Return a key that is equal for equal parameters, in any order.

    Unlike `==`, it tells 1 from true.
    """
    return msgspec.json.encode(parameters, order="sorted") if parameters else b""
