"""Says which team an item or a job counts for."""

from typing import NamedTuple

from registry.models import ApiKey, RegisteredModel, RetiredName

NO_TEAM = 0


class Account(NamedTuple):
    """A team's id or `NO_TEAM`, and a key's prefix or ""."""

    team: int
    key: str


class Accounts:
    """The teams of all keys and models, as they were when it was made."""

    def __init__(self) -> None:
        self._keys = dict(ApiKey.objects.values_list("prefix", "team_id"))
        self._models = dict(RetiredName.objects.values_list("name", "team_id"))
        self._models.update(RegisteredModel.objects.values_list("name", "team_id"))

    def of(self, key: str, model: str) -> Account:
        """Return whose use this is: the key's team's or, if the key has none, the model's team's.

        A `key` that is no API key's prefix, such as the gate's, counts as none.
        """
        team = self._keys.get(key) or self._models.get(model) or NO_TEAM
        return Account(team, key if key in self._keys else "")
