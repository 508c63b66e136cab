"""Resolves a reference such as `iris@live` to a row, or to a frozen version that can be served."""

from msgspec.structs import asdict

from batchline.core.errors import Conflict, NotFound, Unavailable
from batchline.core.names import LIVE, Ref
from batchline.core.releases.policies import Canary, CanaryPolicy, Challenged, Shadow, ShadowPolicy
from batchline.core.versions import Version
from registry.models import Challenger, ModelVersion, RegisteredModel


def find_model(name: str) -> RegisteredModel:
    model = RegisteredModel.objects.filter(name=name).first() if name.isprintable() else None
    if model is None:
        raise NotFound(f"no model named {name[:80]!r}; `batchline status` lists the models")
    return model


def find_version(ref: Ref) -> ModelVersion:
    """Return the row that `ref` names, whatever its status, or raise NotFound."""
    versions = ModelVersion.objects.select_related("model", "artifact").filter(
        model__name=ref.model
    )
    by_number = isinstance(ref.target, int)
    version = versions.filter(**{"number" if by_number else "aliases__name": ref.target}).first()
    if version is None and ref.target == LIVE:
        # Until a first version is ready, the newest says why the model cannot answer.
        newest = versions.order_by("-number").first()
        version = newest if newest and newest.status != ModelVersion.Status.READY else None
    if version is None:
        model = find_model(ref.model)
        missing = f"{'version' if by_number else 'alias'} {ref.target!r}"
        raise NotFound(f"{model} has no {missing}; `batchline status` shows what it has")
    return version


def resolve(ref: Ref) -> Version:
    """Return the ready version that `ref` names, as a frozen snapshot.

    An alias with a canary or a shadow gives its champion as a `Challenged`. A pending version
    raises Unavailable, and a failed one Conflict.
    """
    version = find_version(ref)
    if version.status == ModelVersion.Status.PENDING:
        raise Unavailable(f"{version} is pending: no worker has finished loading it", retry_after=2)
    if version.status == ModelVersion.Status.FAILED:
        raise Conflict(f"{version} failed: {version.error}")
    champion = version.snapshot()
    if isinstance(ref.target, int):
        return champion
    rows = Challenger.objects.filter(alias__version=version, alias__name=ref.target)
    canary = shadow = None
    for row in rows.select_related("version__model"):
        if row.kind == Challenger.Kind.CANARY:
            canary = Canary(row.uid, row.version.snapshot(), CanaryPolicy(**row.terms))
        else:
            shadow = Shadow(row.uid, row.version.snapshot(), ShadowPolicy(**row.terms))
    if canary or shadow:
        return Challenged(**asdict(champion), canary=canary, shadow=shadow)
    return champion
