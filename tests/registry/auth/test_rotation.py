"""A key gets a new secret and stays the same key."""

import time
from datetime import timedelta

import pytest
from django.contrib.auth.models import Permission
from django.utils import timezone

from batchline.core.errors import Unauthenticated
from registry.auth.keys import create_key, find_caller, signing_tokens
from registry.models import ApiKey, OldSecret
from tests.registry.frontends import Api, Refused


def works(token):
    try:
        find_caller(token).check_current()
    except Unauthenticated:
        return False
    return True


@pytest.mark.parametrize("signing", [False, True])
def test_both_secrets_are_one_key_until_the_grace_ends(frontend, signing):
    old = frontend.create_key("shop", models=["m"], rate=5, signing=signing)
    identity = find_caller(old).id
    new = frontend.rotate_key("shop", 2)
    assert new != old
    for caller in map(find_caller, (old, new)):
        assert (caller.id, caller.models, caller.rate) == (identity, {"m"}, 5)
    # Web processes keep a caller, so it must say itself when it ends.
    assert find_caller(old).expires_at == pytest.approx(time.time() + 7200, abs=60)
    assert find_caller(new).expires_at is None
    assert signing_tokens("m") == [new, old] * signing
    stored = str([*ApiKey.objects.values(), *OldSecret.objects.values()])
    assert not any(token.rpartition("_")[2] in stored for token in (old, new))

    OldSecret.objects.update(valid_until=timezone.now())
    assert (works(old), works(new)) == (False, True)
    assert signing_tokens("m") == [new] * signing


def test_rotating_again_cuts_nobody_off_unless_there_is_no_grace(frontend):
    tokens = [
        frontend.create_key("shop"),
        frontend.rotate_key("shop", 24),
        frontend.rotate_key("shop", 24),
    ]
    assert all(map(works, tokens))
    tokens.append(frontend.rotate_key("shop", 0))
    assert [*map(works, tokens)] == [False, False, False, True]


def test_revoking_ends_every_secret(frontend):
    tokens = frontend.create_key("shop"), frontend.rotate_key("shop", 24)
    frontend.revoke_key("shop")
    assert not any(map(works, tokens))


def test_an_expired_key_or_an_endless_grace_is_refused(frontend):
    frontend.create_key("shop")
    with pytest.raises(Refused, match="expected 0 to 8760"):
        frontend.rotate_key("shop", 10**12)
    ApiKey.objects.filter(name="shop").update(expires_at=timezone.now() - timedelta(days=1))
    with pytest.raises(Refused, match="is expired; give it a later expiry"):
        frontend.rotate_key("shop", 1)


def test_the_old_secret_shows_its_last_use(api, admin):
    old = api.create_key("team/shop")
    find_caller(api.rotate_key("team/shop", 1))
    assert [row["last_used_at"] for row in api("GET", "keys/team/shop").json()["old_secrets"]] == [
        None
    ]
    find_caller(old)
    assert api("GET", "keys/team/shop").json()["old_secrets"][0]["last_used_at"]
    page = admin.client.get(f"/admin/registry/apikey/{OldSecret.objects.get().key_id}/change/")
    assert "Old secret" in page.text


def test_a_key_cannot_gain_rights_or_another_name_by_rotating():
    ann = Api("ann", owner="ann", may_approve=True, rate=10)
    create_key("unlimited")
    create_key("bob", scope="manage", owner="bob", rate=10)
    with pytest.raises(Refused, match="cannot grant more than it has"):
        ann.rotate_key("unlimited", 1)
    with pytest.raises(Refused, match="only its owner"):
        ann.rotate_key("bob", 1)
    assert works(ann.rotate_key("ann", 1))
    # Whoever stole the old secret cannot renew it.
    with pytest.raises(Refused, match="an expiry by"):
        ann.rotate_key("ann", 1)


def test_a_user_cannot_gain_rights_or_another_name_by_rotating(admin, client, django_user_model):
    create_key("bob", scope="manage", owner="bob")
    with pytest.raises(Refused, match="only its owner"):
        admin.rotate_key("bob", 1)
    user = django_user_model.objects.create_user("eve", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__endswith="_apikey"))
    client.force_login(user)
    key, _ = create_key("trusting", scope="manage", owner="eve", may_trust_code=True)
    reply = client.post(f"/admin/registry/apikey/{key.pk}/rotate/", {"grace_hours": 1})
    assert reply.status_code == 403
    assert not OldSecret.objects.exists()
