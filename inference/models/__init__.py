"""Defines the database models of the inference app."""

from inference.models.job import Job, JobPart
from inference.models.log import LogErasure, LogFile

__all__ = ["Job", "JobPart", "LogErasure", "LogFile"]
