"""The product's settings, in a home that is thrown away."""

import atexit
import os
import shutil
import tempfile
from urllib.parse import urlsplit

from batchline.core.system.startup import BRIEF_SPINNING

_home = tempfile.mkdtemp(prefix="bl-test-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
for _name in [name for name in os.environ if name.startswith("BATCHLINE_")]:
    del os.environ[_name]
os.environ["BATCHLINE_HOME"] = _home
# The tests share the cores, so a library's idle threads must not spin on them.
os.environ |= BRIEF_SPINNING | {"OMP_WAIT_POLICY": "PASSIVE"}

# The suite runs on PostgreSQL when this names a server, and makes databases of its own there.
TEST_DATABASE_URL = os.environ.get("TEST_DATABASE_URL", "")
if TEST_DATABASE_URL:
    _url = urlsplit(TEST_DATABASE_URL)._replace(path=f"/batchline_test_{os.urandom(6).hex()}")
    os.environ["BATCHLINE_DATABASE_URL"] = _url.geturl()

from batchline.settings import *  # noqa: E402, F403
from batchline.settings import DATABASES  # noqa: E402

# The one that the variables name, so that a test's child processes open it too.
DATABASES["default"]["TEST"] = {"NAME": DATABASES["default"]["NAME"]}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
