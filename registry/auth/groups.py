"""Creates the default groups of admin users: viewer, publisher and approver."""

from typing import Any

from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission

ROLES = ("viewer", "publisher", "approver")
_APPS = ("registry", "inference")
# These hold or grant credentials, so they are left to superusers.
_PRIVATE = ("apikey", "webhook", "delivery", "team")
_APPROVE = "approve_aliasmove"


def make_groups(using: str, **signal: Any) -> None:
    """Create the missing groups after `migrate`. An existing group is left unchanged."""
    state = signal.get("apps", apps)
    if not {"auth", "registry"} <= {app.label for app in state.get_app_configs()}:
        return
    # Django makes an app's permissions only on that app's own post_migrate signal.
    for label in _APPS:
        create_permissions(apps.get_app_config(label), verbosity=0, using=using)
    shared = (
        Permission.objects.using(using)
        .filter(content_type__app_label__in=_APPS)
        .exclude(content_type__model__in=_PRIVATE)
    )
    views = shared.filter(codename__startswith="view_")
    for name, permissions in {
        "viewer": views,
        "publisher": shared.exclude(codename__in=[_APPROVE, "trust_code", "read_log"]),
        "approver": views | shared.filter(codename=_APPROVE),
    }.items():
        group, created = Group.objects.using(using).get_or_create(name=name)
        if created:
            group.permissions.set(permissions)
