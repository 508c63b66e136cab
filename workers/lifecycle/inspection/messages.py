"""What the worker and the inspecting subprocess tell each other, as lines of JSON."""

import msgspec

from batchline.core.config.version_config import VersionConfig
from batchline.core.versions import InspectionResult, Version


class InspectionRequest(msgspec.Struct):
    version: Version
    path: str
    device: str
    # Only test its batching again: the version is ready, and its config is complete.
    retest: bool = False


class InspectionOutcome(msgspec.Struct, tag=True):
    """One that is not `final` holds if the trials that follow it end the process or hang."""

    config: VersionConfig
    inspection: InspectionResult
    final: bool = False


class Calling(msgspec.Struct, tag=True):
    """A trial call of the model begins."""

    # How long it may take, if less than the version's `run_timeout_ms`.
    seconds: float = 0


class InspectionFailure(msgspec.Struct, tag=True):
    code: str
    message: str
    path: str | None


Report = InspectionOutcome | Calling | InspectionFailure
