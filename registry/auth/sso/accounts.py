"""Decides who gets in, to which account, and with which roles and teams.

An account belongs to the provider's `sub`, which never changes and is never reused. A name or an
e-mail address opens no account, since at many providers people choose their own.
"""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.auth.models import Group, User
from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.text import Truncator

from batchline.core.errors import Conflict, Forbidden, Unauthenticated
from registry.auth.people import permissions_of
from registry.models import ApiKey, Identity
from registry.models.fields import storable
from registry.models.identity import MAX_SUBJECT_LENGTH
from registry.teams.reach import REACH_ALL_TEAMS, reach_of

logger = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 150
# What every manage key can do in its owner's name.
_MANAGING = {"registry.add_modelversion", "registry.change_alias", "registry.add_apikey"}


@dataclass(frozen=True)
class Person:
    """What the provider says of the person who logs in. `groups` are the provider's own."""

    subject: str
    name: str
    email: str
    first_name: str
    last_name: str
    groups: frozenset[str]


def identities() -> QuerySet[Identity]:
    """Return the identities at the provider that is in use."""
    return Identity.objects.filter(issuer=settings.BATCHLINE_OIDC_ISSUER)


def is_linked(user: User) -> bool:
    """Return whether an account logs in by single sign-on."""
    return identities().filter(user=user.pk).exists()


def admit(person: Person) -> User:
    """Return the person's account, with exactly the roles and teams that their groups give.

    Raise Forbidden if they give none. The account then loses all that it had, and no new one is
    made. Raise Conflict if a newcomer's name is another account's.
    """
    if len(person.subject) > MAX_SUBJECT_LENGTH or not person.subject.isprintable():
        raise Forbidden("Single sign-on failed: the provider's id for you is not valid.")
    groups = _groups_for(person.groups)
    superuser = not person.groups.isdisjoint(settings.BATCHLINE_OIDC_SUPERUSERS)
    with transaction.atomic():
        identity = identities().select_for_update().filter(subject=person.subject).first()
        user = identity.user if identity else _create(person) if groups or superuser else None
        if user:
            _update(user, person, groups, superuser)
    if user is None or not user.is_staff:
        sent = Truncator(", ".join(sorted(person.groups))).chars(300) or "none"
        raise Forbidden(
            f"None of your groups gives access here. The provider named these: {sent}. "
            "An administrator can map one in BATCHLINE_OIDC_GROUPS."
        )
    if not user.is_active:
        raise Forbidden(f"The account {user} is deactivated.")
    return user


@transaction.atomic
def link(user: User, subject: str) -> None:
    """Give an account to the provider's person `subject`, or with "" to nobody.

    Its password is removed, which also ends its sessions.
    """
    Identity.objects.filter(user=user).delete()
    if subject:
        Identity.objects.create(user=user, issuer=settings.BATCHLINE_OIDC_ISSUER, subject=subject)
    user.set_unusable_password()
    user.save(update_fields=["password"])


def expire_keys(user: User, is_affected: Callable[[ApiKey], bool] = lambda _: True) -> None:
    """Let the person's manage keys expire now. An administrator can give them a later expiry."""
    for key in _keys_of(user.username):
        if key.scope == ApiKey.Scope.MANAGE and key.status == "active" and is_affected(key):
            key.expires_at = timezone.now()
            key.save(update_fields=["expires_at"])
            _record(user, key, "Expired, since its owner lost a right that it uses.")
            logger.warning("the key %r expired, since %r lost a right", key.name, user.username)


def rename_owner(old: str, new: str) -> None:
    """Let a renamed account keep its keys, which name their owner."""
    for key in _keys_of(old):
        key.owner = new
        key.save(update_fields=["owner"])


def check_owner_is_present(key: ApiKey) -> None:
    """Raise Unauthenticated for a manage key whose owner has not logged in for too long.

    The provider never says that someone has left. They only stop coming.
    """
    if not (settings.BATCHLINE_OIDC_ISSUER and key.scope == ApiKey.Scope.MANAGE):
        return
    days = settings.BATCHLINE_OIDC_KEY_DAYS
    # With those of an earlier issuer, where the person may have stayed behind.
    linked = User.objects.filter(identity__isnull=False)
    absent = linked.exclude(last_login__gt=timezone.now() - timedelta(days=days))
    if key.owner.casefold() in map(str.casefold, absent.values_list("username", flat=True)):
        raise Unauthenticated(
            f"this API key works again once its owner, {key.owner}, logs in to the admin, "
            f"which they must do every {days} days"
        )


def _keys_of(name: str) -> list[ApiKey]:
    in_use = ApiKey.objects.filter(revoked_at=None)
    return [key for key in in_use if key.owner.casefold() == name.casefold()]


def _groups_for(sent: Collection[str]) -> list[Group]:
    """Return the roles and teams that BATCHLINE_OIDC_GROUPS gives to the provider's groups.

    A name that comes from the provider, through `*`, can only be a team's. Otherwise whoever may
    name a group there could choose a role here.
    """
    named, filled_in = set(), set()
    for theirs, ours in settings.BATCHLINE_OIDC_GROUPS:
        pattern = re.compile(re.escape(theirs).replace(r"\*", "(.+)"))
        for match in filter(None, map(pattern.fullmatch, sent)):
            if "*" in ours:
                filled_in.add(storable(ours.replace("*", match[1])))
            else:
                named.add(ours)
    teams = Q(name__in=filled_in, team__isnull=False)
    groups = list(Group.objects.filter(Q(name__in=named) | teams))
    for name in sorted(named - {group.name for group in groups}):
        logger.warning("BATCHLINE_OIDC_GROUPS names %r, which is no role or team", name)
    return groups


def _create(person: Person) -> User:
    # A colon must go, since the history reads `key:NAME` and `cli:NAME` as other people.
    name = re.sub(r"[^\w.@+-]", "-", User.normalize_username(person.name))[:_MAX_NAME_LENGTH]
    taken = Conflict(
        f"An account named {name} exists already. If it is yours, ask an administrator to give it "
        f"the single sign-on id {person.subject}"
    )
    # Approvals take names that differ only in case for one person.
    if name.casefold() in map(str.casefold, User.objects.values_list("username", flat=True)):
        raise taken
    try:
        user = User.objects.create_user(name)
        link(user, person.subject)
    except IntegrityError:
        raise taken from None
    return user


def _update(user: User, person: Person, groups: list[Group], superuser: bool) -> None:
    """Make the account match the provider. Its name stays, since approvals go by name."""
    rights, held = _rights(user), (set(user.groups.all()), user.is_superuser)
    user.is_superuser, user.is_staff = superuser, superuser or bool(groups)
    details = ["email", "first_name", "last_name"]
    for field in details:
        setattr(user, field, storable(getattr(person, field))[:_MAX_NAME_LENGTH])
    user.save(update_fields=["is_superuser", "is_staff", *details])
    user.groups.set(groups)
    if held == (set(groups), superuser):
        return
    given = [*sorted(group.name for group in groups), *["superuser status"] * superuser]
    _record(user, user, f"Single sign-on gave: {', '.join(given) or 'no access'}.")
    lost = rights - _rights(user)
    expire_keys(user, lambda key: not user.is_staff or bool(lost & _rights_used_by(key)))


def _rights(user: User) -> set[str | int]:
    """Return the names of a user's permissions, and the ids of the teams that they reach."""
    # Django and `reach_of` cache both on the instance.
    fresh = User.objects.get(pk=user.pk)
    return {*fresh.get_all_permissions(), *(team.pk for team in reach_of(fresh).team_rows())}


def _rights_used_by(key: ApiKey) -> set[str | int | None]:
    return {*_MANAGING, *permissions_of(key), REACH_ALL_TEAMS if key.all_teams else key.team_id}


def _record(user: User, row: User | ApiKey, message: str) -> None:
    rows = type(row).objects.filter(pk=row.pk)
    LogEntry.objects.log_actions(user.pk, rows, CHANGE, message)
