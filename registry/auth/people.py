"""Identifies the person behind an admin user, an API key or a command."""

from registry.models import ApiKey


def person_of(who: str) -> str:
    """Return the person behind `who`, or "" if that is not known.

    `who` is a user's name, `key:NAME` or `cli:LOGIN`. A key stands for its owner, so nobody can
    approve their own move by creating a second key.
    """
    kind, colon, name = who.partition(":")
    if colon and kind == "key":
        keys = ApiKey.objects.filter(name=name, revoked_at=None)
        return (keys.values_list("owner", flat=True).first() or "").casefold()
    return (name if colon and kind == "cli" else who).casefold()


def permissions_of(key: ApiKey) -> set[str]:
    """Return the permissions that a user needs for the special rights of a key."""
    return {name for name, has in special_rights(key).items() if has}


def special_rights(key: ApiKey) -> dict[str, bool]:
    """Return whether a key has each special right, by the permission that gives it to a user."""
    return {
        "registry.approve_aliasmove": key.may_approve,
        "inference.read_log": key.may_read_log,
        "registry.trust_code": key.may_trust_code,
    }
