"""Serves Django's pages for users and groups, with forms that keep what others saved meanwhile."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.forms import UserChangeForm
from django.contrib.auth.models import Group, User
from django.http import HttpRequest

from registry.admin.edit_forms import Edits

admin.site.unregister([User, Group])


class UserForm(Edits, UserChangeForm):  # type: ignore[type-arg]
    """Edits a user."""


class GroupForm(Edits, forms.ModelForm):  # type: ignore[type-arg]
    """Edits a group."""


@admin.register(User)
class UserPages(UserAdmin):  # type: ignore[type-arg]
    """Lists, adds, edits and deletes users. Whoever is given a role may also log in."""

    form: Any = UserForm
    readonly_fields = ["last_login", "date_joined"]
    add_fieldsets = (*UserAdmin.add_fieldsets, ("Role", {"fields": ["groups"]}))

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        user = form.instance
        before = set(user.groups.all())
        super().save_related(request, form, formsets, change)
        promoted = user.is_superuser and "is_superuser" in form.changed_data
        given_role = promoted or set(user.groups.all()) - before
        # Staff status that was unticked in the same save stays off.
        if given_role and not user.is_staff and "is_staff" not in form.changed_data:
            user.is_staff = True
            user.save(update_fields=["is_staff"])
            messages.info(request, f"The user {user} now has Staff status, which logging in needs.")


@admin.register(Group)
class GroupPages(GroupAdmin):
    """Lists, adds, edits and deletes groups."""

    form = GroupForm
