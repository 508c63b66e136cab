"""Defines the JSON messages between a worker and its inspecting subprocess."""

import msgspec

from batchline.core.config.version_config import VersionConfig
from batchline.core.versions import InspectionResult, Version


class InspectionRequest(msgspec.Struct):
    """The version that the subprocess is to inspect, with its folder and device."""

    version: Version
    path: str
    device: str
    # Only test its batching again: the version is ready, and its config is complete.
    retest: bool = False


class InspectionOutcome(msgspec.Struct, tag=True):
    """A report of the completed config and the inspection result.

    One that is not `final` is used if the trials that follow it end the process or hang.
    """

    config: VersionConfig
    inspection: InspectionResult
    final: bool = False


class Calling(msgspec.Struct, tag=True):
    """A report that a trial call of the model begins."""

    # How long it may take, if less than the version's `run_timeout_ms`.
    seconds: float = 0


class InspectionFailure(msgspec.Struct, tag=True):
    """A report that the version cannot be served, with the error that says why."""

    code: str
    message: str
    path: str | None


Report = InspectionOutcome | Calling | InspectionFailure
