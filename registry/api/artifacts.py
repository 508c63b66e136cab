"""/api/v1/artifacts"""

from msgspec.structs import asdict
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options
from registry.api.base import InstallationView
from registry.api.contract import declare
from registry.artifacts import collection


class Collection(Options, frozen=True):
    dry_run: bool = False
    older_than_hours: int = collection.DEFAULT_HOURS


class Collect(InstallationView):
    @declare(collection.Collected, body=Collection)
    def post(self, request: Request) -> Response:
        """Delete the stored files that no version has."""
        return Response(collection.collect(**asdict(self.read(Collection))))
