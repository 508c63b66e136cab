"""Defines the database models of the inference app."""

from inference.models.assessment import Assessment
from inference.models.drift import DriftScore, DriftWatch, Reference
from inference.models.feedback import FeedbackLabel, ModelQuality
from inference.models.formats import WrittenFormat
from inference.models.job import Job, JobPart
from inference.models.log import LogErasure, LogFile

__all__ = [
    "Assessment",
    "DriftScore",
    "DriftWatch",
    "FeedbackLabel",
    "Job",
    "JobPart",
    "LogErasure",
    "LogFile",
    "ModelQuality",
    "Reference",
    "WrittenFormat",
]
