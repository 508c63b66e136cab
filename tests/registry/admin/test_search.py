"""Search and tag filters in the admin's lists. tests.support.postgres runs these there too."""

import unicodedata

import pytest

from registry.auth.keys import create_key
from registry.models import ModelVersion
from registry.releases import aliases, approvals
from registry.versions import edits
from registry.versions.tags import set_tags


@pytest.fixture
def found(admin, ready):
    first, second, other = ready("wine"), ready("wine"), ready("wine-too")
    ModelVersion.objects.filter(pk=other.pk).update(number=2)
    set_tags(first.model, {"team": "search", "valley": "Rhône"})
    set_tags(other.model, {"team": "search-eu", "n": "1"})
    set_tags(second, {"valley": "Rhône", "team": "search"})
    other.model.set_description(unicodedata.normalize("NFD", "Côtes (100%) d'Éole"))
    aliases.finish_move(aliases.request_move("wine", "next", 2, reason="For the Rhône"))
    create_key("Élodie")
    gone = ready("gone").model
    approvals.protect("gone", "live", "ann", "For the Rhône")
    gone.aliases.update(protected=False)
    edits.delete_model(gone)

    def rows(name, **query):
        page = admin.client.get(f"/admin/registry/{name}/", query)
        return sorted(map(str, page.context["cl"].result_list))

    return rows


def test_search_finds_tags_accents_and_references(found):
    for name, text, expected in [
        ("registeredmodel", "team=search", ["wine", "wine-too"]),
        ("registeredmodel", "team=search RHÔNE", ["wine"]),
        ("registeredmodel", "éole", ["wine-too"]),
        ("registeredmodel", '"côtes (100%)"', ["wine-too"]),
        ("registeredmodel", "wine@2", ["wine"]),
        ("registeredmodel", "wine@3", []),
        ("registeredmodel", ".*", []),
        ("registeredmodel", "u00f4", []),
        ("modelversion", "Rhône", ["wine@2"]),
        ("modelversion", "wine@2", ["wine@2"]),
        ("modelversion", "Wine@live", ["wine@1"]),
        ("modelversion", "a@b@c", []),
        ("alias", "wine@2", ["wine@next"]),
        ("aliasmove", "wine@2 rhône", ["wine@next to version 2"]),
        ("archivedmove", "gone@1 RHÔNE", ["gone@live"]),
        ("apikey", "élodie", ["Élodie"]),
        ("registeredmodel", "w " * 21, []),
    ]:
        assert found(name, q=text) == expected, (name, text)


def test_a_tag_filter_is_exact(found, admin):
    assert found("registeredmodel", tag="team=search") == ["wine"]
    assert found("registeredmodel", tag="team") == ["wine", "wine-too"]
    assert found("registeredmodel", tag=["team", "n=1"]) == ["wine-too"]
    assert found("modelversion", tag="valley=Rhône") == ["wine@2"]
    ModelVersion.objects.update(tags={})
    assert found("modelversion", tag="valley=Rhône") == []
