"""Makes later releases of this checkout, each with another number and one more migration."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PACKAGES = ("batchline", "registry", "inference", "workers")
_NEW_FIELD = 'models.CharField(max_length=8, db_default="")'
_MIGRATION = """from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("{app}", "{last}")]
    operations = [{operation}]
"""


def compatible(folder: Path, number: str) -> Path:
    """Return the source of a release that adds a column to the versions, and one to the jobs."""
    _copy(ROOT, folder, number)
    for app, model in (("registry", "ModelVersion"), ("inference", "Job")):
        _migrate(folder, app, f'migrations.AddField("{model}", "added", {_NEW_FIELD})')
        with (folder / app / "models/__init__.py").open("a") as file:
            file.write("from django.db import models\n")
            file.write(f'{model}.add_to_class("added", {_NEW_FIELD})\n')
    return folder


def breaking(before: Path, folder: Path, number: str) -> Path:
    """Return the source of a release that drops a column which the release `before` reads."""
    _copy(before, folder, number)
    _migrate(folder, "registry", 'migrations.RemoveField("ModelVersion", "added")')
    return folder


def _copy(source: Path, folder: Path, number: str) -> None:
    for package in _PACKAGES:
        shutil.copytree(source / package, folder / package)
    (information := folder / f"batchline-{number}.dist-info").mkdir()
    metadata = f"Metadata-Version: 2.1\nName: batchline\nVersion: {number}\n"
    (information / "METADATA").write_text(metadata)


def _migrate(folder: Path, app: str, operation: str) -> None:
    migrations = folder / app / "migrations"
    last = max(file.stem for file in migrations.glob("[0-9]*.py"))
    text = _MIGRATION.format(app=app, last=last, operation=operation)
    (migrations / f"{int(last[:4]) + 1:04}_later.py").write_text(text)
