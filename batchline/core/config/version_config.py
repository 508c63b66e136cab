"""Defines a version's config, and reads it from plain data, YAML or JSON."""

from enum import IntEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from batchline.core.config.environment import EnvironmentConfig
from batchline.core.config.options import Options, parse_options
from batchline.core.data.signature import Signature
from batchline.core.errors import InvalidConfig, TooLarge
from batchline.core.names import NAME_PATTERN

CONFIG_FORMAT = 1
DEFAULT_TIMEOUT_MS = 30_000
MAX_CONFIG_BYTES = 16 * 2**20
# Each list or object takes some 60 bytes.
_MAX_JSON_CONTAINERS = 500_000
DAY_MS = 86_400_000
# The keys of a config that can change without a new version.
EDITABLE = frozenset({"batching", "pool", "examples", "varying_outputs", "log"})

Milliseconds = Annotated[int, Meta(ge=1, le=DAY_MS)]


class Choice(Options, frozen=True):
    """Names a translator or a batchifier, with its options. A config may give the name alone."""

    name: str
    options: dict[str, Any] = {}


RAW = Choice("raw")
STACK = Choice("stack")


class Default(IntEnum):
    """The defaults that registration raises for a model of tables, or a quick ONNX one.

    Unlike the same number from a user, these are left out when a config is stored or sent.
    """

    MAX_ITEMS = 64
    MAX_QUEUED_ITEMS = 10_000


class Batching(Options, frozen=True):
    """Sets how a version's items are batched, how many may be queued, and their timeouts."""

    max_items: Annotated[int, Meta(ge=1, le=65_536)] = Default.MAX_ITEMS
    max_delay_ms: Annotated[float, Meta(ge=0, le=10_000)] = 0
    # How many batches a worker runs at once. None leaves it to the runtime.
    concurrency: Annotated[int, Meta(ge=1, le=64)] | None = None
    max_queued_items: Annotated[int, Meta(ge=1, le=10**9)] = Default.MAX_QUEUED_ITEMS
    max_queued_bytes: Annotated[int, Meta(ge=1, le=2**40)] = 256 * 2**20
    # None is DEFAULT_TIMEOUT_MS, unless the runtime sets another at registration.
    timeout_ms: Milliseconds | None = None
    run_timeout_ms: Milliseconds = 120_000
    load_timeout_ms: Milliseconds = 600_000
    # Whether two keys' items may share a batch. None leaves it to what registration found.
    across_keys: bool | None = None

    def whole(self) -> dict[str, Any]:
        """Return all the settings, with the defaults filled in."""
        return msgspec.structs.asdict(self) | {"timeout_ms": self.timeout_ms or DEFAULT_TIMEOUT_MS}


class Example(Options, frozen=True):
    """One item as a caller sends it, optionally with the outputs that it must give."""

    inputs: dict[str, Any]
    outputs: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    tolerance: Annotated[float, Meta(ge=0)] = 1e-4


class LogConfig(Options, frozen=True, omit_defaults=False):
    """Sets what share of a version's requests the prediction log keeps, and for how long."""

    percent: Annotated[float, Meta(ge=0, le=100)] = 100
    keep_days: Annotated[float, Meta(gt=0, le=3650)] = 30
    # The inputs to leave out.
    exclude: tuple[str, ...] = ()


class VersionConfig(Options, frozen=True):
    """Says how a version is loaded and served.

    A field that is None or empty is read from the artifact at registration.
    """

    runtime: str | None = None
    runtime_options: dict[str, Any] = {}
    signature: Signature = Signature()
    translator: Choice | None = None
    batchifier: Choice | None = None
    batching: Batching = Batching()
    pool: Annotated[str, Meta(pattern=rf"\A{NAME_PATTERN}\Z")] = "default"
    examples: Annotated[tuple[Example, ...], Meta(max_length=256)] = ()
    environment: EnvironmentConfig | None = None
    # Outputs that a clock or a database changes, which are not compared with recorded ones.
    varying_outputs: tuple[str, ...] = ()
    log: LogConfig | None = None


def parse_config(data: object) -> VersionConfig:
    """Check a config's structure. Keys left empty count as absent."""
    if data is None:
        data = {}
    if isinstance(data, dict):
        known = VersionConfig.__struct_fields__
        data = {key: value for key, value in data.items() if value is not None or key not in known}
        for key in ("translator", "batchifier"):
            if isinstance(data.get(key), str):
                data[key] = {"name": data[key]}
        environment = data.get("environment")
        if isinstance(environment, dict) and isinstance(python := environment.get("python"), float):
            # Without quotes, 3.10 is the number 3.1.
            data["environment"] = environment | {"python": "3.10" if python == 3.1 else str(python)}
    return parse_options(data, VersionConfig)


def read_config(text: str | bytes) -> VersionConfig:
    """Parse a config from YAML or JSON text."""
    return parse_config(read_yaml(text, "config"))


def read_yaml(text: str | bytes, what: str) -> Any:
    """Parse YAML or JSON into plain data, within limits. `what` names the text in messages."""
    if len(text) > MAX_CONFIG_BYTES:
        raise TooLarge(f"larger than {MAX_CONFIG_BYTES} bytes", what)
    brackets: Any = ("[", "{") if isinstance(text, str) else b"[{"
    if sum(map(text.count, brackets)) > _MAX_JSON_CONTAINERS:
        raise TooLarge(f"it holds more than {_MAX_JSON_CONTAINERS:,} lists and objects", what)
    try:
        # JSON indented with tabs, or with characters escaped as pairs, is not YAML 1.1.
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # A model's process imports this module, and has no PyYAML.
        from batchline.core.config.yaml_loader import load_yaml

        return load_yaml(text, what)
    except RecursionError as error:
        raise InvalidConfig(f"not valid YAML or JSON: {error}", what) from error
