"""Defines what an inspection reports to the worker."""

import msgspec

from batchline.core.config.version_config import VersionConfig
from batchline.core.samples.sample import TrainingSample
from batchline.core.versions import InspectionResult
from workers.processes.messages import Calling


class InspectionOutcome(msgspec.Struct):
    """A report of the completed config and the inspection result.

    One that is not `final` is used if the trials that follow it end the process or hang.
    """

    config: VersionConfig
    inspection: InspectionResult
    final: bool = False
    # What is to be kept of the training sample.
    sample: TrainingSample | None = None


Report = InspectionOutcome | Calling
