"""The management API's serializers work as DRF's do, and are strict about keys and types."""

import cProfile
import json
from datetime import UTC, datetime

import pytest

from inference.jobs.api import JobFormSerializer
from inference.jobs.options import JobOptions
from registry.api.challengers import NewCanarySerializer
from registry.api.keys import KeyChangesSerializer, NewKeySerializer
from registry.api.models import ModelChangesSerializer
from registry.api.versions import VersionChangesSerializer


def test_validated_data_has_the_values_and_the_defaults():
    serializer = NewKeySerializer(data={"name": " a ", "expires_at": "2030-01-01T02:00:00+02:00"})
    assert serializer.is_valid()
    expected = {"name": " a ", "scope": "predict", "expires_at": datetime(2030, 1, 1, tzinfo=UTC)}
    assert serializer.validated_data.items() >= expected.items()


def test_changes_tell_null_from_absent():
    serializer = KeyChangesSerializer(data={"expires_at": None})
    assert serializer.is_valid()
    assert serializer.validated_data == {"expires_at": None}


@pytest.mark.parametrize(
    ("body", "place", "message"),
    [
        ({"version": "1"}, "version", "expected a whole number, got the text '1'"),
        ({"version": 1.0}, "version", "expected a whole number, got a number with a decimal point"),
        ({"version": 0}, "version", "expected a whole number of at least 1"),
        ({"version": 1, "reason": 1}, "reason", "expected text, got a whole number"),
        (
            {"version": 1, "allow_breaking": 1},
            "allow_breaking",
            "expected true or false, got a whole number",
        ),
        ({"version": 1, "percent": 0}, "percent", "expected a number above 0"),
        ({"versoin": 1}, None, "unknown key `versoin`; did you mean `version`?"),
        ({}, None, "missing key `version`"),
        (None, None, "expected an object, got nothing"),
    ],
)
def test_a_bad_body_is_in_errors_and_in_the_reply(api, body, place, message):
    serializer = NewCanarySerializer(data=body)
    assert not serializer.is_valid()
    assert serializer.errors == {place or "non_field_errors": [message]}
    reply = api.client.put(
        "/api/v1/models/m/aliases/live/canary", json.dumps(body), "application/json"
    )
    error = {"code": "bad_request", "message": f"{place}: {message}" if place else message}
    assert (reply.status_code, reply.json()) == (400, {"error": error})


def test_the_job_form_has_a_field_for_each_option():
    own = {"file", "model", "callback_url", "from_job"}
    assert set(JobFormSerializer().fields) == own | set(JobOptions.__struct_fields__)


@pytest.mark.parametrize("name", ["tag[0]", "tag[0]x", f"tag[{'9' * 5000}]"], ids=len)
def test_only_tag_itself_filters_a_list(api, name):
    api.client.post("/api/v1/models", {"name": "untagged"}, "application/json")
    assert api.client.get("/api/v1/models", {"tag": "x"}).json()["count"] == 0
    reply = api.client.get("/api/v1/models", {name: "x"})
    assert (reply.status_code, reply.json().get("count")) == (200, 1)


@pytest.mark.parametrize("serializer", [ModelChangesSerializer, VersionChangesSerializer])
def test_tags_are_not_validated_one_by_one(serializer):
    """A body may hold two million of them, and only the service counts them."""

    def calls(count):
        tags = {f"t{n}": "v" for n in range(count)} | {"gone": None}
        checked = serializer(data={"tags": tags})
        with cProfile.Profile() as profile:
            assert checked.is_valid()
        assert checked.validated_data["tags"] == tags
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(10_000) - calls(1) < 10_000
