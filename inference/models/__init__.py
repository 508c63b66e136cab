"""Defines the database models of the inference app."""

from inference.models.assessment import Assessment
from inference.models.drift import DriftScore, DriftWatch, Reference
from inference.models.feedback import FeedbackLabel, ModelQuality
from inference.models.formats import WrittenFormat
from inference.models.job import Job, JobPart
from inference.models.log import LogErasure, LogFile
from inference.models.usage import DailyUse, UsageReceipt

__all__ = [
    "Assessment",
    "DailyUse",
    "DriftScore",
    "DriftWatch",
    "FeedbackLabel",
    "Job",
    "JobPart",
    "LogErasure",
    "LogFile",
    "ModelQuality",
    "Reference",
    "UsageReceipt",
    "WrittenFormat",
]
