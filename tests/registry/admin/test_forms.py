"""Tests stale tabs, repeated posts, and the settings that a new version starts from."""

import json
import re
import shutil
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, Permission, User
from django.core.files.uploadedfile import SimpleUploadedFile

from batchline.core.config.options import to_data
from batchline.core.config.version_config import parse_config
from registry.auth.keys import create_key
from registry.models import Alias, AliasMove, ApiKey, Challenger, FormPost, ModelVersion
from registry.versions import edits, publish
from registry.versions.choices import starting_config
from registry.versions.tags import set_tags
from tests.registry.admin.test_admin import FormFields
from tests.registry.frontends import uploaded
from tests.support.models import tensor

UPLOAD = "/admin/registry/modelversion/add/"


class Tab:
    """A page that stays open. After a refusal, it holds what the server sent back."""

    def __init__(self, admin, url):
        self.client = admin.client
        page = self.client.get(url, follow=True)
        self.url = page.redirect_chain[-1][0] if page.redirect_chain else url
        self.fields = FormFields(page).values

    def save(self, changes=None, go_ahead=False):
        """Post the form, and return its warnings, or None if it was saved."""
        ticked = {"_go_ahead": self.form.warnings_digest} if go_ahead else {}
        page = self.client.post(self.url, self.fields | (changes or {}) | ticked)
        if page.status_code == 302:
            return None
        self.fields = FormFields(page).values
        self.form = page.context["adminform"].form if "auth" in self.url else page.context["form"]
        assert not self.form.errors
        return " ".join(self.form.warnings)


def edit_page(version):
    return f"/admin/registry/modelversion/{version.pk}/edit/"


def change(version, **changes):
    return edits.edit_version(version, changes, trust_code=False, edited_by="another")


def newest():
    return ModelVersion.objects.latest("pk")


def test_a_stale_tab_keeps_anothers_batching_pool_and_examples(admin, ready):
    examples = [{"inputs": {"x": [n, n]}} for n in range(4)]
    version = ready(batching={"max_items": 8, "timeout_ms": 50}, examples=examples[:2])
    tab = Tab(admin, edit_page(version))
    change(version, batching={"max_items": 16, "concurrency": 2}, examples=examples[:3])
    mine = {"batching-timeout_ms": "", "config-examples-0-inputs": "x: [3, 3]"}
    assert tab.save(mine) is None
    config = newest().config
    assert to_data(config.batching) == {"max_items": 16, "concurrency": 2}
    assert to_data(config.examples) == [examples[3], examples[1], examples[2]]


def test_a_tick_covers_only_the_clash_that_was_shown(admin, ready):
    version = ready()
    tab = Tab(admin, edit_page(version))
    change(version, batching={"max_items": 16})
    assert re.match(
        "Batching: Max items was changed.* now “16”", tab.save({"batching-max_items": "4"})
    )
    change(version, batching={"max_items": 32})
    assert "“32”" in tab.save(go_ahead=True)
    assert newest().config.batching.max_items == 32
    assert tab.save(go_ahead=True) is None
    assert newest().config.batching.max_items == 4


def test_an_edit_begun_while_pending_keeps_what_the_worker_found(admin, onnx_file, worker):
    version = publish.create_version("m", onnx_file.parent, parse_config({}))
    tab = Tab(admin, edit_page(version))
    worker.work()
    assert tab.save({"batching-max_items": "4"}) is None
    assert (newest(), newest().config.batching.max_items) == (version, 4)
    assert newest().config.signature.inputs


@pytest.mark.parametrize("page", ["registeredmodel", "modelversion"])
def test_tags_are_merged_one_by_one(admin, ready, page):
    version = ready()
    row = version if page == "modelversion" else version.model
    set_tags(row, {"a": "1", "b": "1", "c": "1", "both": "1"})
    tab = Tab(admin, f"/admin/registry/{page}/{row.pk}/change/")
    set_tags(row, {"a": "2", "b": None, "theirs": "", "both": "2"})
    warning = tab.save({"tags": "a=1\r\nb=1\r\nmine=1\r\nboth=3"})
    assert re.fullmatch("Tags: both was changed[^.]*“2”.[^.]*.", warning)
    assert tab.save(go_ahead=True) is None
    row.refresh_from_db()
    assert row.tags == {"a": "2", "theirs": "", "mine": "1", "both": "3"}


def test_a_keys_untouched_expiry_is_kept_whole_and_not_warned_of(admin):
    past = datetime(2001, 2, 3, 4, 5, 6, 789, UTC)
    key, _ = create_key("k", expires_at=past, models=["unknown"])
    assert Tab(admin, f"/admin/registry/apikey/{key.pk}/change/").save({"rate": "3"}) is None
    key.refresh_from_db()
    assert (key.rate, key.expires_at, key.model_names) == (3, past, ["unknown"])


@pytest.mark.parametrize(
    ("page", "field", "text"),
    [("apikey/add", "models", " , "), ("registeredmodel/{}/change", "tags", "a=1\na=2")],
)
def test_text_that_would_be_saved_as_something_else_is_refused(admin, ready, page, field, text):
    url = f"/admin/registry/{page.format(ready().model_id)}/"
    reply = admin.client.post(url, {"name": "k", "scope": "predict", field: text})
    assert list(reply.context["form"].errors) == [field]


def test_a_webhook_for_an_unknown_model_is_warned_of(admin, ready):
    ready("wine")
    fields = {"name": "hook", "url": "http://host/", "models": "wine, wien"}
    warning = Tab(admin, "/admin/registry/webhook/add/").save(fields)
    assert re.fullmatch("No model is named wien.*Did you mean wine\\?", warning)


def test_a_stale_user_form_does_not_give_back_what_was_taken(admin):
    user = User.objects.create_user("ann", is_staff=True, is_superuser=True)
    tab = Tab(admin, f"/admin/auth/user/{user.pk}/change/")
    now = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)
    User.objects.filter(pk=user.pk).update(is_superuser=False, is_active=False, last_login=now)
    on = dict.fromkeys(["is_staff", "is_superuser", "is_active"], "on")
    assert tab.save(on | {"first_name": "Ann", "groups": [], "user_permissions": []}) is None
    user.refresh_from_db()
    assert (user.first_name, user.is_staff, user.last_login) == ("Ann", True, now)
    assert (user.is_superuser, user.is_active) == (False, False)
    assert LogEntry.objects.get().get_change_message() == "Changed First name."


def test_a_groups_permissions_are_merged_one_by_one(admin):
    kept, taken, given, mine = Permission.objects.order_by("pk")[:4]
    group = Group.objects.create(name="g")
    group.permissions.set([kept, taken])
    tab = Tab(admin, f"/admin/auth/group/{group.pk}/change/")
    group.permissions.set([kept, given])
    assert tab.save({"permissions": [kept.pk, taken.pk, mine.pk]}) is None
    assert set(group.permissions.all()) == {kept, given, mine}


def test_a_canarys_form_starts_the_version_that_it_showed_and_merges_a_running_one(admin, ready):
    def terms():
        admin.worker.work()
        canary = Challenger.objects.get()
        return canary.version.number, canary.terms["percent"], canary.terms["min_requests"]

    ready(), ready()
    url = f"/admin/registry/alias/{Alias.objects.get().pk}/set/canary/"
    tab = Tab(admin, url)
    ready()
    assert tab.save({"percent": "20", "min_requests": "30"}) is None
    assert terms() == (2, 20, 30)
    first, second = Tab(admin, url), Tab(admin, url)
    assert first.save({"percent": "40"}) is None
    terms()
    # The page says anew what the button will do.
    shown = {name: Tab(admin, url).fields[name] for name in second.fields if name != "_seen"}
    assert second.save(shown | {"percent": "20", "min_requests": "50"}) is None
    assert terms() == (2, 40, 50)


def test_a_page_that_was_left_open_deletes_nothing_that_it_did_not_list(admin, ready):
    url = f"/admin/registry/registeredmodel/{ready().model_id}/delete/"
    tab = Tab(admin, url)
    ready()
    assert "this list has changed" in admin.client.post(url, tab.fields, follow=True).text
    assert ModelVersion.objects.count() == 2
    Tab(admin, url).save()
    assert not ModelVersion.objects.exists()


def test_a_time_that_the_browser_sends_without_its_seconds_is_no_change(admin):
    key, _ = create_key("k", expires_at=datetime(2090, 1, 2, 3, 4, tzinfo=UTC))
    tab = Tab(admin, f"/admin/registry/apikey/{key.pk}/change/")
    ApiKey.objects.update(expires_at=None)
    assert tab.save({"expires_at": "2090-01-02T03:04", "rate": "3"}) is None
    assert (ApiKey.objects.get().rate, ApiKey.objects.get().expires_at) == (3, None)


def test_a_form_that_is_sent_twice_makes_one_version(admin, onnx_file):
    def send(tab):
        return admin.client.post(UPLOAD, tab.fields | {"name": "m", "file": uploaded(onnx_file)})

    tab = Tab(admin, UPLOAD)
    assert send(tab)["Location"] == send(tab)["Location"]
    assert ModelVersion.objects.count() == 1
    send(Tab(admin, UPLOAD))
    assert ModelVersion.objects.count() == 2
    # The cookie's token names no page.
    tab.fields["csrfmiddlewaretoken"] = admin.client.cookies["csrftoken"].value
    assert send(tab)["Location"] != send(tab)["Location"]


@pytest.mark.parametrize("rotate", [False, True])
def test_a_repeated_post_shows_the_same_secret_which_is_not_stored_as_it_is(admin, rotate):
    page = f"{create_key('k')[0].pk}/rotate" if rotate else "add"
    url = f"/admin/registry/apikey/{page}/"
    fields = Tab(admin, url).fields | {"name": "k", "scope": "predict"}
    first, second = (re.search(r">(bl_\w+)<", admin.client.post(url, fields).text)[1] for _ in "12")
    assert first == second
    assert ApiKey.objects.get().old_secrets.count() == rotate
    stored = bytes(FormPost.objects.get().reply)
    assert first.encode() not in stored
    with pytest.raises(zlib.error):
        zlib.decompress(stored)


def test_a_client_that_keeps_one_token_gets_each_change_that_it_asks_for(admin, onnx_file):
    key = create_key("k")[0]
    url = f"/admin/registry/apikey/{key.pk}/change/"
    token = {"csrfmiddlewaretoken": Tab(admin, url).fields["csrfmiddlewaretoken"]}

    def rate_after(rate):
        admin.client.post(url, token | {"rate": rate})
        return ApiKey.objects.get().rate

    assert [rate_after(rate) for rate in (5, 7, 5)] == [5, 7, 5]
    ApiKey.objects.update(rate=9)
    FormPost.objects.update(created_at=datetime.now(UTC) - timedelta(seconds=11))
    assert rate_after(5) == 5

    for content in (b"one", b"two"):
        file = SimpleUploadedFile("model.onnx", content)
        admin.client.post(UPLOAD, token | {"name": "m", "file": file})
    assert [version.artifact.size for version in ModelVersion.objects.all()] == [3, 3]


def test_a_refused_post_is_tried_again_without_the_script(admin, ready):
    token = {"csrfmiddlewaretoken": Tab(admin, UPLOAD).fields["csrfmiddlewaretoken"]}
    url = f"/admin/registry/registeredmodel/{ready().model_id}/move/"
    fields = token | {"alias": "next", "version": 2}
    assert 'class="error"' in admin.client.post(url, fields, follow=True).text
    ready()
    admin.client.post(url, fields)
    assert AliasMove.objects.filter(alias="next").exists()

    url, fields = "/admin/registry/apikey/add/", token | {"name": "k", "scope": "predict"}
    create_key("k")
    assert admin.client.post(url, fields).context["form"].errors
    ApiKey.objects.update(name="other")
    assert ">bl_" in admin.client.post(url, fields).text


def test_a_secret_is_not_shown_again_to_a_user_who_has_lost_the_right(admin):
    url = "/admin/registry/apikey/add/"
    fields = {"name": "k", "scope": "predict", "_page": "one"}
    assert ">bl_" in admin.client.post(url, fields).text
    User.objects.update(is_superuser=False)
    assert admin.client.post(url, fields).status_code == 403


def test_a_repeat_waits_for_the_first_post_and_then_says_that_it_is_under_way(admin, monkeypatch):
    url = "/admin/registry/apikey/add/"
    fields = Tab(admin, url).fields | {"name": "k", "scope": "predict", "_page": "one"}
    shown = admin.client.post(url, fields).text
    reply, posts = FormPost.objects.get().reply, FormPost.objects.all()
    posts.update(reply=None)
    with monkeypatch.context() as patch:
        patch.setattr("registry.admin.form_posts.WAIT_SECONDS", 0)
        assert admin.client.post(url, fields).status_code == 409
    monkeypatch.setattr("registry.admin.form_posts.sleep", lambda _: posts.update(reply=reply))
    assert admin.client.post(url, fields).text == shown


def test_an_error_message_goes_to_the_script_and_the_post_can_be_tried_again(admin, ready):
    url = f"/admin/registry/registeredmodel/{ready().model_id}/move/"
    fields = {"alias": "next", "version": 2, "_page": "one"}

    def send():
        return admin.client.post(url, fields, headers={"X-Sent-By": "forms.js"})

    assert "2" in send().json()["error"]["message"]
    ready()
    assert "location" in send().json()


def test_a_new_version_starts_from_what_was_chosen_and_edited_not_from_what_was_inferred(
    admin, ready, onnx_file, tmp_path
):
    example = {"inputs": {"x": [1, 2]}}
    first = ready(
        translator="table",
        batching={"max_items": 8, "timeout_ms": 5},
        examples=[example | {"outputs": {"y": [2, 4]}}],
    )
    change(first, batching={"timeout_ms": None, "concurrency": 2, "max_delay_ms": 3})
    ready(pool="other")
    (tmp_path / "config.yaml").write_text("batching: {concurrency: 3, max_delay_ms: 4}")
    given = {"file": uploaded(onnx_file), "config": uploaded(tmp_path / "config.yaml")}
    assert Tab(admin, f"{UPLOAD}?name=m").save(given | {"batching-max_delay_ms": "5"}) is None
    assert to_data(newest().config) == {
        "runtime": "onnx",
        "translator": {"name": "table"},
        "batching": {"max_items": 8, "max_delay_ms": 5, "concurrency": 3},
        "examples": [example],
    }
    assert Tab(admin, f"{UPLOAD}?name=m&from=2").fields["config-pool"] == ["other"]
    assert Tab(admin, f"{UPLOAD}?name=m&from=none").fields["translator"] == ""


def test_a_known_name_on_an_empty_form_warns_of_what_it_leaves_behind(admin, ready, onnx_file):
    ready(translator="table", batching={"max_items": 8})
    warning = Tab(admin, UPLOAD).save({"name": "m", "file": uploaded(onnx_file)})
    assert "m@1 has settings that this form leaves empty: translator, batching." in warning
    assert ModelVersion.objects.count() == 1


def test_leaving_out_the_example_that_the_earlier_version_had_is_warned_of(admin, onnx_file):
    example = SimpleUploadedFile("rows.csv", b"a,b\n1,2\n")
    assert (
        Tab(admin, UPLOAD).save({"name": "m", "file": uploaded(onnx_file), "example": example})
        is None
    )
    warning = Tab(admin, f"{UPLOAD}?name=m").save({"file": uploaded(onnx_file)})
    assert "m@1 was registered with an example" in warning


def test_who_may_not_see_a_version_does_not_start_from_it(client, ready):
    ready(pool="private")
    user = User.objects.create_user("adder", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="add_modelversion"))
    client.force_login(user)
    assert FormFields(client.get(f"{UPLOAD}?name=m")).values["config-pool"] == [""]


def test_what_another_tools_folder_says_is_not_taken_for_a_choice(frontend, onnx_file, tmp_path):
    triton = onnx_file.with_name("config.pbtxt")
    triton.write_text('backend: "onnxruntime"\nmax_batch_size: 7')
    (onnx_file.parent / "1").mkdir()
    onnx_file.rename(onnx_file.parent / "1" / onnx_file.name)
    archive = shutil.make_archive(tmp_path / "triton", "zip", onnx_file.parent)
    (tmp_path / "config.json").write_text(json.dumps({"batching": {"concurrency": 2}}))
    frontend.register("m", [Path(archive)], tmp_path / "config.json")
    assert newest().config.batching.max_items == 7
    assert to_data(starting_config(newest())) == {"batching": {"concurrency": 2}}


def test_a_version_with_no_record_passes_on_its_translator_and_batching(ready):
    ready(translator="table", batching={"max_items": 8})
    ModelVersion.objects.update(chosen_json="")
    expected = {"translator": {"name": "table"}, "batching": {"max_items": 8}}
    assert to_data(starting_config(newest())) == expected


def test_a_failed_edit_is_corrected_on_the_files_that_it_shared(admin, ready):
    first = ready(batching={"max_items": 8})
    signature = to_data(first.config.signature) | {"inputs": [tensor("wrong", "FP32", [2], max=9)]}
    publish.mark_failed(change(first, signature=signature, batching={"max_items": None}), "no")
    tab = Tab(admin, f"{UPLOAD}?name=m&from=2&correct")
    assert tab.save({"signature-inputs-0-name": "x"}) is None
    made = newest()
    assert (made.number, made.artifact, to_data(made.config.batching)) == (3, first.artifact, {})
    assert to_data(starting_config(made)) == {
        "signature": {"inputs": [tensor("x", "FP32", [2], max=9)]}
    }


def test_a_failed_versions_source_is_filled_in_again(admin, onnx_file):
    made = publish.create_version("m", onnx_file.parent, parse_config({}), source="hf:org/repo@1")
    publish.mark_failed(made, "no")
    assert Tab(admin, f"{UPLOAD}?name=m&from=1&correct").fields["source"] == ["hf:org/repo@1"]
