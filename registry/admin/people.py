"""Serves Django's pages for users and groups, with forms that keep what others saved meanwhile."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin, messages
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.forms import UserChangeForm
from django.contrib.auth.models import Group, User
from django.http import HttpRequest

from batchline.core.errors import BadRequest
from registry.admin.edit_forms import Edits
from registry.admin.pages import TeamRules
from registry.auth.sso import accounts
from registry.models import Team
from registry.models.identity import MAX_SUBJECT_LENGTH
from registry.teams import teams
from registry.teams.reach import reach_of

# Each log-in by single sign-on overwrites these.
_FROM_PROVIDER = ["first_name", "last_name", "email", "is_staff", "is_superuser", "groups"]

admin.site.unregister([User, Group])


class UserForm(Edits, UserChangeForm):  # type: ignore[type-arg]
    """Edits a user, and says which person at the provider of single sign-on they are."""

    sso_id = forms.CharField(
        label="Single sign-on id",
        max_length=MAX_SUBJECT_LENGTH,
        required=False,
        help_text="The provider's id of this person, which the log-in page shows them. Changing it "
        "removes the password. With an id, the provider's groups decide the roles and teams.",
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not settings.BATCHLINE_OIDC_ISSUER:
            del self.fields["sso_id"]
        elif identity := accounts.identities().filter(user=self.instance).first():
            self.initial["sso_id"] = identity.subject

    def clean_sso_id(self) -> str:
        subject: str = self.cleaned_data["sso_id"]
        if other := accounts.identities().filter(subject=subject).exclude(user=self.instance):
            raise forms.ValidationError(f"The user {other[0].user} has this id.")
        return subject


class GroupForm(Edits, forms.ModelForm):  # type: ignore[type-arg]
    """Edits a group, and makes it a team."""

    is_team = forms.BooleanField(
        label="Team",
        required=False,
        help_text="A team can own models and keys, which other teams then do not reach. Its "
        "members get their permissions from their other groups.",
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if "is_team" in self.fields and hasattr(self.instance, "team"):
            self.fields["is_team"].initial = self.fields["is_team"].disabled = True

    def clean(self) -> Any:
        if self.cleaned_data.get("is_team") and "name" in self.cleaned_data:
            try:
                teams.check_team_name(self.cleaned_data["name"])
            except BadRequest as error:
                self.add_error("name", f"As the name of a team: {error.message}.")
        return super().clean()


@admin.register(User)
class UserPages(TeamRules[User], UserAdmin):  # type: ignore[type-arg]
    """Lists, adds, edits and deletes users. Whoever is given a role may also log in."""

    form: Any = UserForm
    readonly_fields = ["last_login", "date_joined"]
    add_fieldsets = (*UserAdmin.add_fieldsets, ("Role", {"fields": ["groups"]}))

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        fieldsets = super().get_fieldsets(request, obj)
        if obj and settings.BATCHLINE_OIDC_ISSUER:
            return [fieldsets[0], ("Single sign-on", {"fields": ["sso_id"]}), *fieldsets[1:]]
        return fieldsets

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        fields = super().get_readonly_fields(request, obj)
        return [*fields, *_FROM_PROVIDER] if obj and accounts.is_linked(obj) else fields

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        if change and "username" in form.changed_data and accounts.is_linked(obj):
            accounts.rename_owner(User.objects.get(pk=obj.pk).username, obj.username)
        super().save_model(request, obj, form, change)

    def delete_model(self, request: HttpRequest, obj: User) -> None:
        self.delete_queryset(request, User.objects.filter(pk=obj.pk))

    def delete_queryset(self, request: HttpRequest, queryset: Any) -> None:
        for user in filter(accounts.is_linked, queryset):
            accounts.expire_keys(user)
        super().delete_queryset(request, queryset)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        user = form.instance
        if "is_active" in form.changed_data and not user.is_active and accounts.is_linked(user):
            accounts.expire_keys(user)
        if "sso_id" in form.changed_data:
            accounts.link(user, form.cleaned_data["sso_id"])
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
class GroupPages(TeamRules[Group], GroupAdmin):
    """Lists, adds, edits and deletes groups, which are roles or teams."""

    form = GroupForm
    # A team is deleted by its own rules, which the bulk action would pass over.
    actions = None
    list_display = ["name", "kind"]
    list_select_related = ["team"]

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        makes_teams = reach_of(request.user).all_teams and (
            self.has_change_permission(request) if obj else self.has_add_permission(request)
        )
        return ["name", *["is_team"] * makes_teams, "permissions"]

    def save_model(self, request: HttpRequest, obj: Group, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        asked = form.cleaned_data.get("is_team") and reach_of(request.user).all_teams
        if asked and not hasattr(obj, "team"):
            teams.create_team(obj.name)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        if team := Team.objects.filter(pk=objs[0].pk).first():
            return [f"The team {team}"], {}, set(), teams.owned_by(team)
        return super().get_deleted_objects(objs, request)

    def delete_model(self, request: HttpRequest, obj: Group) -> None:
        if team := Team.objects.filter(pk=obj.pk).first():
            teams.delete_team(team)
        else:
            super().delete_model(request, obj)

    def kind(self, group: Group) -> str:
        return "team" if hasattr(group, "team") else "role"
