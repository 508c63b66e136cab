"""Serves Django's pages for users and groups, with forms that keep what others saved meanwhile."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.forms import UserChangeForm
from django.contrib.auth.models import Group, User

from registry.admin.edit_forms import Edits

admin.site.unregister([User, Group])


class UserForm(Edits, UserChangeForm):  # type: ignore[type-arg]
    """Edits a user."""


class GroupForm(Edits, forms.ModelForm):  # type: ignore[type-arg]
    """Edits a group."""


@admin.register(User)
class UserPages(UserAdmin):  # type: ignore[type-arg]
    """Lists, adds, edits and deletes users."""

    form: Any = UserForm


@admin.register(Group)
class GroupPages(GroupAdmin):
    """Lists, adds, edits and deletes groups."""

    form = GroupForm
