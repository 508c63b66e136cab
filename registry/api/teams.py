"""Serves /api/v1/teams."""

from django.contrib.auth.models import Permission
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import Forbidden
from registry.api.base import ManagementViewSet
from registry.api.fields import TextField, TypedField
from registry.api.serializers import StrictSerializer
from registry.auth.keys import find_key
from registry.auth.people import special_rights
from registry.teams import teams


class NewTeamSerializer(StrictSerializer):
    """A request to make a team."""

    name = TextField()


class TeamChangesSerializer(StrictSerializer):
    """A request to add and remove members, by their user names."""

    add_members = TypedField(list[str], default=list)
    remove_members = TypedField(list[str], default=list)


@extend_schema(tags=["Teams"])
class TeamViewSet(ManagementViewSet):
    """Lists, makes, changes and deletes teams."""

    lookup_field = "name"

    @extend_schema(responses=teams.TeamData)
    def list(self, request: Request) -> Response:
        """List the teams that the key reaches, by name."""
        return self.page(teams.list_teams(self.caller.reach), teams.describe_team)

    @extend_schema(request=NewTeamSerializer, responses={201: teams.TeamData})
    def create(self, request: Request) -> Response:
        """Make a team. A group of that name becomes the team, with its members."""
        teams.check_all_teams(self.caller.reach, "create a team")
        name = teams.check_team_name(self.validated_body(NewTeamSerializer)["name"])
        self._check_rights_of(name)
        return Response(teams.describe_team(teams.create_team(name)), 201)

    @extend_schema(request=TeamChangesSerializer, responses=teams.TeamData)
    def partial_update(self, request: Request, name: str) -> Response:
        """Add members to a team, and remove others."""
        teams.check_all_teams(self.caller.reach, "change a team")
        team, changes = teams.find_team(name), self.validated_body(TeamChangesSerializer)
        if changes["add_members"]:
            self._check_rights_of(team.name)
        teams.change_members(team, **changes)
        return Response(teams.describe_team(team))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        """Delete a team that has no model and no key in use."""
        teams.check_all_teams(self.caller.reach, "delete a team")
        teams.delete_team(teams.find_team(name))
        return Response(status=204)

    def _check_rights_of(self, group: str) -> None:
        """Raise Forbidden if a group gives its members a right that this key lacks."""
        given = Permission.objects.filter(group__name=group)
        rights = special_rights(find_key(self.caller.name))
        for app, codename in given.values_list("content_type__app_label", "codename"):
            # Whoever may change users or groups can take any right.
            if not rights.get(f"{app}.{codename}", app != "auth"):
                raise Forbidden(
                    f"a key cannot grant more than it has: the group {group!r} has the permission "
                    f"{codename}; use the admin, or a command on the server"
                )
