"""Limits the size of one request."""

from dataclasses import dataclass

from batchline.core.errors import BadRequest, TooLarge


@dataclass(frozen=True)
class Limits:
    """The limits on one request's size. Each check raises an error that says what is over."""

    max_body_bytes: int = 64 * 2**20
    max_items: int = 10_000
    max_elements: int = 16 * 2**20
    max_depth: int = 40

    def check_body(self, size: int) -> None:
        if size > self.max_body_bytes:
            raise TooLarge(
                f"the body is larger than {self.max_body_bytes} bytes (BATCHLINE_MAX_BODY_BYTES)"
            )

    def check_items(self, count: int) -> None:
        if count < 1:
            raise BadRequest("the request has no items")
        if count > self.max_items:
            raise TooLarge(
                f"the request has {count} items; the limit is {self.max_items} "
                "(BATCHLINE_MAX_ITEMS)"
            )

    def check_elements(self, count: int) -> None:
        if count > self.max_elements:
            raise TooLarge(
                f"the request has {count} tensor elements; the limit is {self.max_elements} "
                "(BATCHLINE_MAX_ELEMENTS)"
            )
