"""Defines the database models of the inference app."""

from inference.models.job import Job, JobPart

__all__ = ["Job", "JobPart"]
