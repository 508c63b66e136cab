"""Defines the `runtime_options` of the `remote` runtime."""

import re
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from batchline.core.config.options import Options
from batchline.core.config.version_config import Milliseconds

Protocol = Literal["v1", "v2", "grpc-v2", "openai"]

_MODEL_URL = re.compile(
    r"(https?://[^?#]+?)/(v1|v2)/models/([^/:?#]+)(?:/versions/([^/:?#]+))?(?:/infer|:predict|/)?"
)


class Address(NamedTuple):
    """The parts of a model's URL on another server."""

    server: str
    api: str
    model: str
    version: str

    def __str__(self) -> str:
        version = f"/versions/{self.version}" if self.version else ""
        return f"{self.server}/{self.api}/models/{self.model}{version}"


def parse_address(url: str) -> Address | None:
    """Split a model's URL into its parts. Return None if it is not a v1 or v2 model URL."""
    match = _MODEL_URL.fullmatch(url)
    return Address(*match.groups("")) if match else None


class RemoteOptions(Options, frozen=True):
    """The options of the `remote` runtime: where the model is, and how to call it."""

    url: Annotated[
        str,
        Meta(max_length=2000, description="The model's, as in http://triton:8000/v2/models/NAME"),
    ]
    protocol: Annotated[Protocol, Meta(description="Default: v1 or v2, as in the URL")] | None = (
        None
    )
    contents: (
        Annotated[
            Literal["raw", "typed"],
            Meta(description="How tensors are sent. Default: raw, where the server takes it"),
        ]
        | None
    ) = None
    timeout_ms: Annotated[Milliseconds, Meta(description="For one call, with its retries")] = 30_000
    retries: Annotated[int, Meta(ge=0, le=10, description="While the server is unavailable")] = 2
    image_urls: Annotated[
        tuple[str, ...],
        Meta(
            max_length=100, description="With openai: where it may fetch callers' images; * is any"
        ),
    ] = ()
    share_prefixes: Annotated[
        bool, Meta(description="With openai: let keys reuse each other's cached prompts")
    ] = False

    def __post_init__(self) -> None:
        address = parse_address(self.url)
        if address is None:
            raise ValueError("url must be http(s)://HOST/v2/models/NAME, or the same with v1")
        if "@" in address.server:
            raise ValueError("url must hold no password; see BATCHLINE_REMOTE_TOKENS")
        if self.protocol and not self.protocol.replace("openai", "v1").endswith(address.api):
            raise ValueError(f"the protocol is {self.protocol}, but url has /{address.api}/models")
        if self.protocol == "grpc-v2" and address.server.count("/") > 2:
            raise ValueError("with gRPC, url has nothing between the port and /v2/models")
        if self.protocol != "openai" and (self.image_urls or self.share_prefixes):
            raise ValueError("image_urls and share_prefixes need the protocol openai")
        if not all(
            url == "*" or url.startswith(("http://", "https://")) for url in self.image_urls
        ):
            raise ValueError("each of image_urls must be * or begin with http:// or https://")
        if self.contents == "raw" and address.api == "v1":
            raise ValueError("the v1 protocol has no raw contents")
