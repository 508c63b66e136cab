"""Serves /api/v1/teams."""

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.base import ManagementViewSet
from registry.api.fields import TextField, TypedField
from registry.api.serializers import StrictSerializer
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
        team = teams.create_team(self.validated_body(NewTeamSerializer)["name"])
        return Response(teams.describe_team(team), 201)

    @extend_schema(request=TeamChangesSerializer, responses=teams.TeamData)
    def partial_update(self, request: Request, name: str) -> Response:
        """Add members to a team, and remove others."""
        teams.check_all_teams(self.caller.reach, "change a team")
        team = teams.find_team(name)
        teams.change_members(team, **self.validated_body(TeamChangesSerializer))
        return Response(teams.describe_team(team))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        """Delete a team that has no model and no key in use."""
        teams.check_all_teams(self.caller.reach, "delete a team")
        teams.delete_team(teams.find_team(name))
        return Response(status=204)
