"""Lists the formats that processes share, with the numbers that this release reads and writes."""

from functools import cache

from django.apps import apps
from django.db.migrations.loader import MigrationLoader

from batchline.core.pipelines.graph import PINNED_FORMAT
from batchline.core.releases.comparison import CASE_FORMAT
from batchline.store import keys, membership
from batchline.store.announcements import Spoken
from batchline.store.queue import messages
from batchline.store.telemetry import series
from inference.upgrades import tables

# Besides these, each table's column `format` is a format, named after the table.
_OUTSIDE_THE_DATABASE = {
    "Redis keys": keys.FORMAT,
    "entries and results": messages.FORMAT,
    "heartbeats": membership.FORMAT,
    "series": series.FORMAT,
    "comparisons": CASE_FORMAT,
    "pipelines": PINNED_FORMAT,
    "failures": 1,
    "version logs": 1,
    "converted tables": 1,
}
# Numbers that this release reads and does not write yet, so that the next one can roll in.
_READ_AHEAD: dict[str, int] = {}


@cache
def spoken_formats() -> dict[str, Spoken]:
    """Return each format by name. A release reads every number up to its `reads`."""
    written = dict(_OUTSIDE_THE_DATABASE)
    formats = {}
    known = MigrationLoader(None).disk_migrations.values()
    for app in tables.APPS:
        latest = max(tables.number(each) for each in known if each.app_label == app)
        formats[tables.format_name(app)] = Spoken(latest, tables.needed(known, app))
        for model in apps.get_app_config(app).get_models():
            for field in model._meta.fields:
                if field.name == "format" and isinstance(field.default, int):
                    written[model._meta.db_table] = field.default
    return formats | {name: Spoken(_READ_AHEAD.get(name, n), n) for name, n in written.items()}
