"""Does the part of `up` that needs Django: migrates, and prints credentials and a first call.

It runs as a child process that then exits, so that `up` itself stays small.
"""

import http.client
import json
import os
import secrets
import shlex
import time
from urllib.parse import urlsplit

import click

from batchline.cli import OneLineErrors, setup_django


@click.command(cls=OneLineErrors)
@click.option("--url", required=True)
@click.option("--fd", type=int, required=True, help="Gets one byte once the database is migrated.")
@click.option("--workers", type=int, required=True)
@click.option("--demo", type=bool, required=True)
def welcome(url: str, fd: int, workers: int, demo: bool) -> None:
    setup_django()
    from django.core.management import call_command

    from batchline import demo as demo_model
    from batchline.launch.preflight import check_redis, check_storage
    from batchline.path_prefix import PREFIX

    url += PREFIX
    check_storage()
    check_redis()
    call_command("migrate", verbosity=0, skip_checks=True)
    key = _show_credentials(url)
    if demo:
        demo_model.register()
    os.write(fd, b".")
    if demo and workers:
        demo_model.wait()
    # Any other status is an answer too: a proxy's settings may redirect or refuse this caller.
    while _status(url, "/readyz" if workers else "/healthz") in (None, 503):
        time.sleep(0.05)

    curl = f'curl -H "Authorization: Bearer {key or "$BATCHLINE_API_KEY"}" '
    if demo:
        body = shlex.quote(json.dumps(demo_model.request()))
        curl += f"{shlex.quote(url)}/api/v1/models/{demo_model.NAME}/predict -d {body}"
    else:
        curl += f"{shlex.quote(url)}/api/v1/status"
    when = "Try it:" if workers else "Models run once you start `batchline worker`. Then try:"
    click.echo(f"\n{when}\n\n  {curl}\n\nbatchline is ready at {url} (Ctrl-C stops it)")


def _show_credentials(url: str) -> str | None:
    """Print how to log in. On a database with no user, first create an admin and an API key.

    They are printed at once, since a later failure would lose them. Return the new key, if any.
    """
    from django.conf import settings
    from django.contrib.auth.models import User
    from django.db import transaction

    from registry.auth.keys import create_key
    from registry.models import ApiKey

    password = key = None
    with transaction.atomic():
        if not User.objects.exists():
            if settings.BATCHLINE_PASSWORDS:
                password = secrets.token_hex(12)
                User.objects.create_superuser("admin", password=password)
            if not ApiKey.objects.filter(name="first").exists():
                key = create_key("first")[1]
    lines = [f"Home:      {settings.BATCHLINE_HOME.path}", f"Admin:     {url}/admin/"]
    if password:
        lines += ["User:      admin", f"Password:  {password}"]
    elif settings.BATCHLINE_PASSWORDS:
        lines += ["For a new password:  batchline manage changepassword admin"]
    if key:
        kept = "the password and the key: they are" if password else "the key: it is"
        lines += [f"API key:   {key}", f"Keep {kept} not shown again."]
    else:
        lines += ["For a new key:       export BATCHLINE_API_KEY=$(batchline key create NAME)"]
    click.echo("\n".join(lines))
    return key


def _status(url: str, path: str) -> int | None:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


if __name__ == "__main__":
    welcome()
