"""What an action is said to do is what it does, and the CLI, the API and the admin say the same."""

import html
import json
import re

import pytest

from registry.models import Alias, AliasMove, Challenger
from registry.releases import aliases, approvals, challengers
from registry.versions import edits
from tests.registry.frontends import Refused, agreement

CANARY_ENDS = "The canary of m@live, version 3 at 10%, ends"


@pytest.fixture(autouse=True)
def live(ready, worker, redis_client):
    """The alias, moved from version 1 to 2, with version 3 as its canary and its shadow."""
    ready(), ready(), ready()
    aliases.finish_move(aliases.request_move("m", "live", 2))
    for kind in ("canary", "shadow"):
        challengers.request_challenger("m", "live", kind, "ann", version=3, percent=10)
        worker.work()
    return Alias.objects.get()


def shown(page):
    notice = re.search(r'id="consequences">(.*?)</div>', page.text, re.S)[1]
    return [html.unescape(line) for line in re.findall(r"<p>(.*?)</p>", notice)]


def history():
    return list(AliasMove.objects.order_by("pk").values_list("kind", "challenger", "reason"))


@pytest.mark.parametrize(
    ("action", "command", "page", "said"),
    [
        ("move&version=1", "alias set m live 1", "promote/?version=1", CANARY_ENDS),
        ("rollback", "alias rollback m live", "rollback/", CANARY_ENDS),
        ("remove", "alias remove m live", "delete/", CANARY_ENDS),
        ("protect", "alias protect m live", "protect/", "takes a second person too"),
        ("canary&version=1", "canary set m live 1", "set/canary/?version=1", CANARY_ENDS),
        ("shadow&version=1", "shadow set m live 1", "set/shadow/?version=1", "only one shadow"),
    ],
)
def test_each_front_end_says_the_same_and_does_nothing(
    api, cli, admin, live, action, command, page, said
):
    before = history()
    lines = api("GET", f"models/m/aliases/live/consequences?action={action}").json()["consequences"]
    assert said in " ".join(lines)
    assert cli(*command.split(), "--dry-run").splitlines() == lines
    url = f"/admin/registry/alias/{live.pk}/{page}"
    assert shown(admin.client.get(url)) == lines
    form = {"version": 1, "percent": 5, "max_error_percent": 5, "min_requests": 5}
    assert shown(admin.client.post(url, form | {"keep_inputs_hours": 0})) == lines
    assert history() == before


@pytest.mark.parametrize(
    ("command", "ended", "why"),
    [
        ("alias set m live 3", ["canary_end", "shadow_end"], "The alias moved to version 3."),
        ("alias rollback m live", ["canary_end", "shadow_end"], "The alias moved to version 1."),
        ("alias remove m live", ["canary_end", "shadow_end"], "The alias was removed."),
        ("canary set m live 1", ["canary_end"], "Version 1 took its place."),
        ("canary set m live 3 --percent 20", [], ""),
        ("alias set m live 2", [], ""),
    ],
)
def test_every_end_of_a_challenger_is_in_the_history(cli, command, ended, why):
    cli(*command.split())
    assert [e for e in history() if e[0].endswith("_end")] == [(kind, 3, why) for kind in ended]
    assert Challenger.objects.filter(version__number=3).count() == 2 - len(ended)


def test_a_page_that_was_left_open_agrees_to_nothing_new(admin, live):
    challengers.stop_challenger("m", "live", "canary", "ann")
    path = f"alias/{live.pk}/rollback"
    agreed = agreement(admin.client.get(f"/admin/registry/{path}/"))
    aliases.finish_move(challengers.request_challenger("m", "live", "canary", "bob", version=1))
    with pytest.raises(Refused, match="something other than the page said"):
        admin.post(path, **agreed)
    assert not AliasMove.objects.filter(is_rollback=True).exists()


def test_adding_an_alias_that_exists_moves_nothing(admin, live):
    before = history()
    page = admin.post(f"registeredmodel/{live.model_id}/move", alias="live", version=1, add="yes")
    assert "m@live exists already" in page.text
    assert history() == before


def test_the_admin_does_not_promote_the_live_version_and_a_script_may_repeat_itself(
    admin, api, live
):
    before = history()
    assert "nothing to promote" in admin.confirm(f"alias/{live.pk}/promote", "version=2").text
    assert history() == before
    move = api("PUT", "models/m/aliases/live", {"version": 2}).json()
    assert (move["status"], move["version"], move["summary"]) == ("done", 2, "stays at 2")


def test_an_approver_is_told_which_other_requests_would_fail(admin, live):
    approvals.protect("m", "live", "ann")
    mine, _ = (aliases.request_move("m", "live", number, "ann") for number in (3, 1))
    said = shown(admin.client.get(f"/admin/registry/aliasmove/{mine.pk}/change/"))
    assert [line for line in said if "request" in line] == [
        "The request of ann that awaits approval (2 → 1) fails."
    ]


def test_the_history_shows_the_reason_beside_the_comment(admin, cli, live):
    admin.confirm(f"alias/{live.pk}/rollback", reason="Too many false alarms")
    admin.worker.work()
    approvals.protect("m", "live", "ann")
    request = aliases.request_move("m", "live", 3, "ann", reason="Retrained in May")
    approvals.reject(request, "bob", "Not on a Friday")
    texts = [
        admin.client.get(f"/admin/registry/{page}/").text
        for page in (f"registeredmodel/{live.model_id}/change", "aliasmove")
    ]
    texts.append(cli("alias", "history", "m"))
    Alias.objects.update(protected=False)
    edits.delete_model(live.model)
    texts.append(admin.client.get("/admin/registry/archivedmove/").text)
    for text in texts:
        for words in ("Too many false alarms", "Retrained in May", "Not on a Friday"):
            assert words in text


def test_the_command_prints_both_arms(cli):
    assert (
        json.loads(cli("canary", "show", "m", "live", "--json"))["arms"]["canary"]["version"] == 3
    )
    assert re.search(r"REFUSED.*\n2 +0 .*\n3 +0 ", cli("canary", "show", "m", "live"))


def test_deleting_says_what_becomes_of_aliases(admin, live):
    first = live.model.versions.get(number=1)
    page = admin.client.get(f"/admin/registry/modelversion/{first.pk}/delete/")
    assert "m@live can no longer be rolled back" in shown(page)[0]
    page = admin.client.get(f"/admin/registry/registeredmodel/{live.model_id}/delete/")
    assert f"{CANARY_ENDS}." in shown(page)


def test_a_request_shows_its_terms_in_words(admin):
    move = AliasMove.objects.get(kind="canary")
    page = admin.client.get(f"/admin/registry/aliasmove/{move.pk}/change/")
    assert "After 50 of them, it rolls back if over 5% of its valid items fail." in page.text
