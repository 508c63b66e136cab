"""Says whether a pipeline may call a model: it may not if another team has not shared it."""

from batchline.core.errors import BatchlineError
from registry.models import RegisteredModel


def has_consent(pipeline: str, step: str) -> bool:
    """Return whether the model `pipeline` may have the model `step` as a step."""
    owned = RegisteredModel.objects.filter(name=step, team__isnull=False)
    others = owned.exclude(team__models__name=pipeline)
    return not others.exclude(shared_with__models__name=pipeline).exists()


def check_consent(pipeline: str, step: str, error: type[BatchlineError]) -> None:
    """Raise `error` unless the model `pipeline` may have the model `step` as a step."""
    if has_consent(pipeline, step):
        return
    if team := _team_of(pipeline):
        remedy = f"that team can share it: `batchline model edit {step} --share-with {team}`"
    else:
        remedy = "a pipeline needs a team, with which that team can then share it"
    raise error(f"the model {step!r} belongs to another team; {remedy}")


def stranger(pipeline: str, step: str) -> str:
    """Return how to speak of a pipeline to those who reach `step`, if they may not reach it too."""
    team = _team_of(pipeline)
    return f"a pipeline of the team {team}" if team and team != _team_of(step) else ""


def _team_of(model: str) -> str | None:
    return RegisteredModel.objects.filter(name=model).values_list("team__name", flat=True).first()
