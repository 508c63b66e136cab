"""Collects what each version prints or logs, and sends it to the version's log in Redis."""

from workers.logs.writer import VersionLog, version_log

__all__ = ["VersionLog", "version_log"]
