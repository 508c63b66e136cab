"""The product's settings, in a home that is thrown away."""

import atexit
import os
import shutil
import tempfile

_home = tempfile.mkdtemp(prefix="bl-test-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
# The suite runs on PostgreSQL when this names a server.
_database = os.environ.get("TEST_DATABASE_URL", "")
for _name in [name for name in os.environ if name.startswith("BATCHLINE_")]:
    del os.environ[_name]
os.environ.update(BATCHLINE_HOME=_home, BATCHLINE_DATABASE_URL=_database)

from batchline.settings import *  # noqa: E402, F403
from batchline.settings import DATABASES  # noqa: E402

if not _database:
    # A file, so that other processes can open it.
    DATABASES["default"]["TEST"] = {"NAME": DATABASES["default"]["NAME"]}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
