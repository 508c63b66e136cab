"""Starting and ending canaries and shadows, alike from the CLI, the API and the admin."""

import json

import numpy as np
import pytest

from batchline.core.data.items import Items, single
from batchline.core.errors import Conflict, ModelError
from batchline.core.names import parse_ref
from batchline.core.releases.comparison import Evidence, Sample
from batchline.core.releases.policies import Challenged
from batchline.store.telemetry.experiment_counts import Pair, add_evidence
from registry.models import Alias, AliasMove, Challenger, Delivery, Webhook
from registry.releases import aliases, approvals, challengers
from registry.versions import edits
from registry.versions.resolve import resolve
from tests.registry.frontends import Admin, Api, Refused
from tests.support.models import config

FORM = {"percent": 5, "max_error_percent": 5, "min_requests": 50, "keep_inputs_hours": 0}


@pytest.fixture(autouse=True)
def versions(ready, redis_client):
    return [ready(), ready()]


def start(frontend, kind, version=2, **policy):
    if isinstance(frontend, Api):
        frontend._done(
            frontend("PUT", f"models/m/aliases/live/{kind}", {"version": version, **policy})
        )
    elif isinstance(frontend, Admin):
        frontend.confirm(
            f"alias/{Alias.objects.get().pk}/set/{kind}", version=version, **FORM | policy
        )
        frontend.worker.work()
        frontend.post(f"registeredmodel/{Alias.objects.get().model_id}/compare")
    else:
        options = [f"--{name.replace('_', '-')}={value}" for name, value in policy.items()]
        frontend(kind, "set", "m", "live", version, *[o.removesuffix("=True") for o in options])


def stop(frontend, kind):
    if isinstance(frontend, Api):
        reply = frontend("DELETE", f"models/m/aliases/live/{kind}")
        assert reply.status_code == 204 or frontend._done(reply)
    elif isinstance(frontend, Admin):
        frontend.confirm(f"alias/{Alias.objects.get().pk}/stop/{kind}")
    else:
        frontend(kind, "stop", "m", "live")


def running(kind):
    champion = resolve(parse_ref("m"))
    return getattr(champion, kind) if isinstance(champion, Challenged) else None


def request(kind="canary", by="ann", **policy):
    return challengers.request_challenger("m", "live", kind, by, version=2, **policy)


@pytest.mark.parametrize("kind", ["canary", "shadow"])
def test_start_change_and_stop(frontend, kind, versions):
    start(frontend, kind, percent=10)
    start(frontend, kind, percent=25, reason="it looks well")
    assert (running(kind).version.number, running(kind).policy.percent) == (2, 25)
    assert not isinstance(resolve(parse_ref("m@1")), Challenged)
    with pytest.raises(Conflict, match=f"the {kind} of m@live"):
        edits.delete_version(versions[1])
    stop(frontend, kind)
    assert not isinstance(resolve(parse_ref("m")), Challenged)
    history = AliasMove.objects.filter(challenger=2).order_by("pk").values_list("kind", "reason")
    assert list(history) == [(kind, ""), (kind, "it looks well"), (f"{kind}_end", "")]
    with pytest.raises(Refused, match=f"has no {kind}"):
        stop(frontend, kind)


def test_what_the_gate_or_the_policy_refuses_does_not_start(frontend, worker, ready):
    for percent in (0, 101, "nan"):
        with pytest.raises(Refused):
            start(frontend, "canary", percent=percent)
    with pytest.raises(Refused, match=r"must be another|valid choice"):
        start(frontend, "canary", version=1)
    ready(**config("INT64"))
    with pytest.raises(Refused, match="break its callers"):
        start(frontend, "canary", version=3)
    worker.gate_error = "an example gave 7"
    with pytest.raises(Refused, match="an example gave 7"):
        start(frontend, "canary", version=3, allow_breaking=True)
    assert not Challenger.objects.exists()


def test_the_command_keeps_the_policy_options_that_it_is_not_given(cli):
    start(cli, "canary", max_p95_ms=200, min_requests=7)
    start(cli, "canary", percent=50)
    policy = {"percent": 50, "max_error_percent": 5, "max_p95_ms": 200, "min_requests": 7}
    assert json.loads(cli("canary", "show", "m", "live", "--json"))["terms"] == policy
    start(cli, "canary", max_p95_ms=0)
    assert "max p95 ms         none" in cli("canary", "show", "m", "live")


def test_on_a_protected_alias_a_canary_awaits_approval_and_a_shadow_does_not(worker):
    Alias.objects.update(protected=True)
    api = Api(owner="ann")
    assert api("PUT", "models/m/aliases/live/shadow", {"version": 2}).status_code == 200
    reply = api("PUT", "models/m/aliases/live/canary", {"version": 2})
    worker.work()
    assert (reply.status_code, running("canary")) == (202, None)
    approvals.approve(AliasMove.objects.get(pk=reply.json()["id"]), "bob")
    worker.work()
    assert running("canary").version.number == 2


def test_a_rollback_is_announced_once_and_a_change_under_way_cannot_undo_it(worker):
    request()
    worker.work()
    Webhook.objects.create(name="chat", url="https://chat.invalid/hook", model_names=[])
    uid, raised = running("canary").uid, request(percent=50)
    assert [challengers.dismiss(uid, "too many errors") for _ in range(2)] == [True, False]
    aliases.finish_move(raised)
    assert running("canary") is None
    assert Delivery.objects.filter(event="canary_rollback.done").count() == 1


def test_a_verdict_on_an_earlier_policy_does_not_end_the_canary(worker):
    request(max_error_percent=1)
    worker.work()
    earlier = running("canary").uid
    request(max_error_percent=50)
    worker.work()
    assert not challengers.dismiss(earlier, "too many errors")


def test_challengers_end_when_the_alias_moves_and_go_with_their_model(api, versions):
    start(api, "canary")
    start(api, "shadow")
    api.set_alias("m", "live", 1)
    assert Challenger.objects.count() == 2
    api.set_alias("m", "live", 2)
    assert not Challenger.objects.exists()
    api.roll_back("m", "live")
    assert resolve(parse_ref("m")).number == 1
    start(api, "canary")
    edits.delete_model(versions[0].model)


def test_the_page_shows_callers_text_as_text_and_inputs_only_to_some(
    admin_client, client, django_user_model, redis_client, versions
):
    inputs = [single(0, {"x": np.array("<i>secret</i>", object)})]
    old, new = (Items(1, [single(0, {"items": np.array(y, object)})]) for y in ("<b>", "<u>"))
    failed = Items(1, [], {0: ModelError("<script>")})
    samples = [Sample("a", inputs, old, 1, new, 1), Sample("b", inputs, old, 1, failed, 1)]
    evidence = Evidence(versions[0].inspection.caller_signature, samples)
    add_evidence(redis_client, Pair(*(v.uid for v in versions)), evidence, 60_000)
    path = f"/admin/registry/registeredmodel/{versions[0].model_id}/compare/"
    page = admin_client.get(path).text
    assert all(f"&lt;{tag}&gt;" in page for tag in ("i", "b", "u", "script"))
    viewer = django_user_model.objects.create_user("vi", is_staff=True)
    viewer.groups.add(viewer.groups.model.objects.get(name="viewer"))
    client.force_login(viewer)
    page = client.get(path).text
    assert "&lt;u&gt;" in page
    assert "secret" not in page
    forget = f"alias/{Alias.objects.get().pk}/forget/2"
    admin_client.post(f"/admin/registry/{forget}/")
    assert "Nothing to compare yet" not in admin_client.get(path).text
    Admin(admin_client, None).confirm(forget)
    assert "Nothing to compare yet" in admin_client.get(path).text
