"""The schema and the reference pages have every route, and no route that is not there."""

import inspect
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
from drf_spectacular.checks import schema_check
from drf_spectacular.validation import validate_schema
from jsonschema import Draft202012Validator

from inference.openapi.views import whole_document
from tests.inference.openapi.finding import UNSUPPORTED, Found, api_routes, url_patterns

REFERENCE = Path(__file__).parents[3] / "docs" / "reference"


@pytest.fixture(scope="module")
def offered():
    """`/v2/pipelines/` is only another spelling of `/v2/models/`."""
    routes = [route for route in api_routes() if not UNSUPPORTED.fullmatch(route.path)]
    return {route.shape for route in routes if not route.path.startswith("/v2/pipelines/")}


def test_the_schema_has_exactly_the_routes(offered):
    paths = whole_document()["paths"]
    described = {Found(method.upper(), path).shape for path in paths for method in paths[path]}
    assert sorted(described ^ offered) == [("GET", "/api/docs"), ("GET", "/api/schema")]


def test_the_schema_is_valid_and_each_route_says_what_it_does():
    document = whole_document()
    validate_schema(document)
    operations = [each for methods in document["paths"].values() for each in methods.values()]
    assert [each["operationId"] for each in operations if "summary" not in each] == []
    assert len({each["operationId"] for each in operations}) == len(operations)
    referred = set(re.findall(r"#/components/schemas/([^']+)", str(document)))
    assert referred - set(document["components"]["schemas"]) == set()


@pytest.mark.parametrize("route", ["predict", "validate", "requests"])
def test_only_a_stored_request_takes_a_callback(route):
    document = whole_document()
    content = document["paths"][f"/api/v1/models/{{ref}}/{route}"]["post"]["requestBody"]["content"]
    bodies = {
        "application/json": {"items": [{"inputs": {}}]},
        "multipart/form-data": {"file": ["a"]},
    }
    for kind, body in bodies.items():
        fits = Draft202012Validator(document | content[kind]["schema"]).is_valid
        assert fits(body)
        assert fits(body | {"callback_url": "https://a.example/"}) == (route == "requests")


def test_a_list_states_the_bounds_of_its_pages():
    parameters = whole_document()["paths"]["/api/v1/models"]["get"]["parameters"]
    schemas = {each["name"]: each["schema"] for each in parameters}
    assert schemas["limit"] == {"type": "integer", "minimum": 1, "maximum": 1000}
    assert schemas["offset"] == {"type": "integer", "minimum": 0}
    assert schemas["tag"] == {"type": "array", "items": {"type": "string"}}


def test_drf_spectacular_understands_every_view():
    assert schema_check(None) == []


def test_an_action_validates_with_the_serializers_that_it_declares():
    actions = {
        getattr(pattern.callback.cls, name)
        for _, pattern in url_patterns()
        for name in getattr(pattern.callback, "actions", {}).values()
    }
    assert actions
    for action in actions:
        decorators, _, body = inspect.getsource(action).partition("    def ")
        declared, used = (set(re.findall(r"\w+Serializer", text)) for text in (decorators, body))
        assert used <= declared, action.__qualname__


def test_the_reference_pages_list_every_route(offered):
    text = "\n".join(page.read_text() for page in REFERENCE.glob("*.md"))
    listed = set()
    for method, path in re.findall(r"`(GET|POST|PUT|PATCH|DELETE) (/[^`?\s]*)", text):
        # What stands in brackets may be left out.
        pieces = [("", p) if at % 2 else (p,) for at, p in enumerate(re.split(r"[\[\]]", path))]
        for choice in itertools.product(("", "/api/v1"), *pieces):
            listed.add(Found(method, "".join(choice)).shape)
    assert sorted(offered - listed) == []


def test_starting_the_server_loads_neither_a_schema_nor_single_sign_on():
    code = (
        "import sys, batchline.asgi, batchline.urls\n"
        "print({'drf_spectacular.views', 'inference.openapi.hooks', 'authlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
