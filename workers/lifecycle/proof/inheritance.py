"""Gives a version that an edit makes the packages that its parent needs."""

from pathlib import Path

from batchline.core.errors import BadRequest
from batchline.core.versions import Version
from registry.models import Proof
from workers.environments.environment import Environment
from workers.environments.provision import Provider
from workers.lifecycle.proof.proving import OtherAnswers, Releases, serving_environment
from workers.logs import version_log

# What each version that this process has inspected has inherited, by its uid.
_inherited: dict[str, Releases] = {}


def inherited_environment(
    version: Version, folder: Path, device: str, environment: Environment | None
) -> Environment | None:
    """Return where to inspect a new version: in `environment`, unless its parent cannot run there.

    An edit makes a version on its parent's files. It must not record the wrong answers that the
    parent is kept from giving. One that names another environment has chosen its packages.
    """
    _inherited.pop(version.uid, None)
    relatives = Proof.of_ready().filter(version__artifact__versions__uid=version.uid)
    for proof in relatives.select_related("version__model").order_by("-pk"):
        parent = proof.version.snapshot()
        if parent.config.environment == version.config.environment:
            break
    else:
        return environment
    try:
        if serving_environment(parent, folder, device, environment) is environment:
            return environment
    except OtherAnswers as error:
        raise OtherAnswers(f"it has the files of {parent}, and {error}") from error
    except BadRequest:
        # The edit may be the cure for a parent that does not load.
        return environment
    _inherited[version.uid] = proof.python, proof.packages
    version_log(version.uid, str(version)).write(f"It runs in the packages that {parent} needs.")
    return Provider(version, folder, device).from_releases(proof.python, proof.packages)


def inherited_releases(version: Version) -> Releases | None:
    """Return what `inherited_environment` chose for a version, if not its usual packages."""
    return _inherited.get(version.uid)
