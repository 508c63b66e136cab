"""The person behind an admin user, a key or a command."""

from registry.models import ApiKey


def person_of(who: str) -> str:
    """`who` is a user's name, `key:NAME` or `cli:LOGIN`. Empty if the person is not known.

    A key is its owner, so making another key makes nobody a second person.
    """
    kind, colon, name = who.partition(":")
    if colon and kind == "key":
        keys = ApiKey.objects.filter(name=name, revoked_at=None)
        return (keys.values_list("owner", flat=True).first() or "").casefold()
    return (name if colon and kind == "cli" else who).casefold()
