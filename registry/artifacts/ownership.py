"""Records and checks which installation owns the artifact store.

Files that no row names are deleted as leftovers, so two installations on one store would delete
each other's. Only the owner, which `owner.json` in the store names, adds or deletes files. A copy
of the owner's database may be a restored backup or a clone that runs beside it, so it may add files
but not delete any.
"""

import logging
import re
from pathlib import Path

import msgspec
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, storages
from django.db import connection

from batchline.core.errors import Conflict, Unavailable
from batchline.core.system.disk import replace_text
from registry.artifacts.storage import bucket_errors, listing, open_stored
from registry.models import Artifact, Installation, ModelVersion

logger = logging.getLogger(__name__)

# It holds a folder for the prediction log of each version, named by the version's uid.
LOG_FOLDER = "log"
_RECORD = "owner.json"
_UID = re.compile(r"[0-9a-f]{32}")
_REMEDY = (
    "give this one a folder or prefix of its own in BATCHLINE_STORAGE_URL or, if no other uses "
    "the store, run `batchline claim`"
)


class _Owner(msgspec.Struct):
    format: int
    installation: str
    database: str
    # Folders that were there before the claim and may be another's: `UID`, `jobs/ID`, `log/UID`.
    spared: frozenset[str]


def check_owner(to_delete: bool = False) -> frozenset[str]:
    """Raise Conflict unless this installation owns the store, and return the folders to spare.

    A store with no owner is claimed, unless it has artifacts and this database knows none of them.
    """
    with bucket_errors():
        owner = _read()
        if owner is None:
            folders = artifact_folders()
            may_claim = not folders or folders & _known()
            # Another process of this installation may have claimed it, and begun an upload.
            owner = _read() or (_claim(_unknown_folders()) if may_claim else None)
    if owner is None:
        raise Conflict(f"the artifact store has only the files of another installation; {_REMEDY}")
    _check(owner, to_delete)
    return owner.spared


def may_delete() -> bool:
    """Return whether this installation may delete files from the store.

    This writes nothing, since the disk may be full.
    """
    try:
        with bucket_errors():
            owner = _read()
        if owner:
            _check(owner, to_delete=True)
    except (Conflict, Unavailable) as error:
        logger.warning("the files stay in the artifact store: %s", error)
        return False
    return True


def claim_store(with_unknown_files: bool = False) -> None:
    """Make this installation the store's owner, replacing any other.

    Files that no row names are spared from later clean-ups, unless `with_unknown_files` is set.
    """
    with bucket_errors():
        _claim(frozenset() if with_unknown_files else _unknown_folders())


def artifact_folders() -> set[str]:
    """Return the names of the store's top-level folders that look like artifact uids."""
    return {uid for uid in listing("")[0] if _UID.fullmatch(uid)}


def logs_of_no_version() -> set[str]:
    """Return the folders of prediction logs whose versions this database does not know."""
    uids = set(listing(LOG_FOLDER)[0]).difference(
        ModelVersion.objects.values_list("uid", flat=True)
    )
    return {f"{LOG_FOLDER}/{uid}" for uid in uids if _UID.fullmatch(uid)}


def _check(owner: _Owner, to_delete: bool) -> None:
    if owner.installation != Installation.own_uid():
        raise Conflict(f"the artifact store belongs to another installation; {_REMEDY}")
    if to_delete and owner.database != _database_mark():
        raise Conflict(f"this database is a copy or a restore of the store's owner; {_REMEDY}")


def _database_mark() -> str:
    """Return an id that differs for a copy of the database, but not for another route to it."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT system_identifier, oid FROM pg_control_system(), pg_database "
                "WHERE datname = current_database()"
            )
            return "{}/{}".format(*cursor.fetchone())
    file, storage = Path(connection.settings_dict["NAME"]).resolve(), storages["default"]
    # A home is copied or moved with its own store inside.
    store = Path(storage.path("")).resolve() if isinstance(storage, FileSystemStorage) else None
    if store and store.parent == file.parent:
        return file.name
    return str(file.stat().st_ino)


def _known() -> set[str]:
    return set(Artifact.objects.values_list("uid", flat=True))


def _unknown_folders() -> frozenset[str]:
    jobs = {f"jobs/{uid}" for uid in listing("jobs")[0]}
    return frozenset(jobs | logs_of_no_version() | (artifact_folders() - _known()))


def _read() -> _Owner | None:
    try:
        with open_stored(_RECORD) as file:
            return msgspec.json.decode(file.read(), type=_Owner)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise Conflict(f"the artifact store's {_RECORD} cannot be read; {_REMEDY}") from error


def _claim(spared: frozenset[str]) -> _Owner:
    owner = _Owner(1, Installation.own_uid(), _database_mark(), spared)
    record, storage = msgspec.json.encode(owner, order="deterministic"), storages["default"]
    if isinstance(storage, FileSystemStorage):
        path = Path(storage.path(_RECORD))
        path.parent.mkdir(parents=True, exist_ok=True)
        # As readable as the store's other files, since its processes may run as several users.
        replace_text(path, record.decode(), mode=0o644)
    else:
        storage.save(_RECORD, ContentFile(record))
    return owner
