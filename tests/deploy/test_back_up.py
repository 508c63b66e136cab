"""docs/howto/back-up.md on PostgreSQL. tests/homes has the rest of that page."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import models
from tests.support.pages import commands, run
from tests.support.postgres import MISSING, Postgres, find_initdb, fresh_database

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_initdb(), reason=MISSING)]


def test_a_dump_of_a_running_server_restores_on_an_empty_redis(make_stack, tmp_path):
    dump, restore = commands("back-up", "PostgreSQL")
    path = f"{Path(find_initdb()).resolve().parent}:{os.environ['PATH']}"
    with Postgres() as server, fresh_database(server.url) as one, fresh_database(server.url) as two:
        old = make_stack(BATCHLINE_DATABASE_URL=one, PATH=path)
        old.register("scale", models.scale_onnx(tmp_path, 2))
        new = make_stack(start=False, BATCHLINE_DATABASE_URL=two, PATH=path)
        run(dump, old.env, tmp_path)
        shutil.copytree(old.home / "artifacts", new.home / "artifacts")
        run(restore, new.env, tmp_path)

        new.use_keys(old.key, old.manage_key)
        new.start_up()
        assert new.predict("scale", {"x": 2}).json()["results"][0]["outputs"] == {"y": 4}
        assert new.register("scale", models.scale_onnx(tmp_path, 3)) == "scale@2"
        assert "a copy or a restore" in new.cli("collect", check=False).stderr
        new.cli("claim")
        new.cli("collect")
