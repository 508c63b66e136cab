"""Registers with an example on a real server, by each way in, and looks for its rows as others."""

import html
import re
from urllib.parse import urljoin, urlsplit

import httpx
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

from batchline.core.errors import BatchlineError
from tests.support import models

# In every row, and so also among the statistics. No model learns it.
SECRET = "Quenby-Marsh"
NUMBER = "7340291"
FRAME = pd.DataFrame(
    {
        "id": [f"Unread-{at}" for at in range(40)],
        "remark": [f"{SECRET} {'good' if at % 2 else 'bad'}" for at in range(40)],
        "income": [float(NUMBER)] * 40,
        "label": [0, 1] * 20,
    }
)
USERS = """
from django.contrib.auth.models import Group, User
for name in ("viewer", "publisher"):
    user = User.objects.create_user(f"sample-{name}", password="a long password", is_staff=True)
    user.groups.add(Group.objects.get(name=name))
"""


def pipeline():
    columns = make_column_transformer(
        (HashingVectorizer(n_features=8), "remark"), ("passthrough", ["income"])
    )
    return make_pipeline(columns, DecisionTreeClassifier()).fit(
        FRAME.drop(columns="label"), FRAME.label
    )


@pytest.fixture(scope="module")
def manage(stack):
    with httpx.Client(base_url=f"{stack.url}/api/v1/", headers=stack.manage_headers) as client:
        yield client


@pytest.fixture(scope="module")
def log_in(stack):
    stack.python(USERS)
    opened = []

    def log_in(group):
        opened.append(
            browser := httpx.Client(base_url=stack.url, follow_redirects=True, timeout=60)
        )
        browser.get("/admin/login/")
        form = {"username": f"sample-{group}", "password": "a long password", "next": "/admin/"}
        page = browser.post("/admin/login/", data=form | token(browser))
        assert page.url.path == "/admin/"
        return browser

    yield log_in
    for browser in opened:
        browser.close()


def token(browser):
    return {"csrfmiddlewaretoken": browser.cookies["csrftoken"]}


def settled(stack, manage, path):
    stack.up.wait_until(lambda: manage.get(path).json()["status"] != "pending", "it is inspected")
    return manage.get(path).json()


@pytest.fixture(scope="module")
def churn(manager, manage, stack, tmp_path_factory):
    """Version 1 is ready, 2 has failed with an error that quotes a row, and 3 is an edit of 1."""
    model = pipeline()
    assert manager.register("sample-churn", model, example=FRAME) == "sample-churn@1"
    refusing = models.python_model(
        tmp_path_factory.mktemp("refusing"), 'raise ValueError(inputs["remark"][0])'
    )
    with pytest.raises(BatchlineError, match=f"sample-churn@2 failed: example, row .*{SECRET}"):
        manager.register(
            "sample-churn",
            refusing,
            example=FRAME[["remark"]],
            config={"signature": {"outputs": [models.tensor("y")]}},
            trust_code=True,
        )
    manage.patch("models/sample-churn/versions/1", json={"new_version": True})
    assert settled(stack, manage, "models/sample-churn/versions/3")["status"] == "ready"
    return model


def test_the_version_is_proved_on_the_rows_and_keeps_only_the_columns_that_it_reads(churn, manage):
    version = manage.get("models/sample-churn/versions/1").json()
    sample = manage.get("models/sample-churn/versions/1/sample").json()
    assert version["sample"] == {"rows": 8, "answers": 8}
    assert version["proof"]["items"] >= 8
    assert list(sample["profiles"]) == ["remark", "income"]
    assert "Unread" not in str(sample)
    rows = FRAME.drop(columns="label").iloc[[row["position"] for row in sample["rows"]]]
    assert np.allclose(
        [r["answer"]["probabilities"] for r in sample["rows"]], churn.predict_proba(rows)
    )
    assert manage.get("models/sample-churn/versions/3/sample").json() == sample
    assert manage.get("models/sample-churn/versions/2/sample").status_code == 404


def test_the_same_example_makes_no_new_version(churn, manager):
    again = manager.register("sample-churn", churn, example=FRAME.copy(), if_changed=True)
    assert again == "sample-churn@1"


def crawl(browser, *more):
    """Home, and each page that it or a page about the model links to; a path with one query."""
    starts = ["/admin/", "/admin/registry/modelversion/?q=sample-churn"]
    waiting, pages = list(dict.fromkeys([*starts, *more])), {}
    seen = {urlsplit(url).path for url in waiting}
    while waiting:
        url = waiting.pop()
        pages[url] = text = browser.get(url).text
        if url in starts or re.search("<title>[^<]*sample-churn", text):
            for link in re.findall(r'<a [^>]*href="([^"#]+)', text):
                target = urljoin(url, html.unescape(link))
                if target.startswith("/") and urlsplit(target).path not in seen:
                    seen.add(urlsplit(target).path)
                    waiting.append(target)
    return pages


def quoting(pages):
    return {url for url, text in pages.items() if SECRET in text or NUMBER in text.replace(",", "")}


def test_only_those_who_may_manage_the_model_see_its_rows(churn, log_in, stack, manager):
    manager.set_alias("sample-churn", "staging", 3)
    managed = crawl(log_in("publisher"))
    samples = {url for url in managed if urlsplit(url).path.endswith("/sample/")}
    failed = {url for url, text in managed.items() if "This version cannot be served" in text}
    assert len(samples) == 2
    assert samples | failed <= quoting(managed)
    viewer = log_in("viewer")
    pages = crawl(viewer, *managed)
    assert quoting(pages) == set()
    assert all("example, row" in pages[url] for url in failed)
    assert {viewer.get(url).status_code for url in samples} == {403}


def test_no_route_shows_a_row_to_a_key_that_only_predicts(churn, stack):
    paths = stack.http.get("/api/schema/", headers={"Accept": "application/json"}).json()["paths"]
    replies = {}
    for number in "123":
        for path, methods in paths.items():
            url = re.sub(r"\{(version|number)\}", number, path)
            url = url.replace("{ref}", f"sample-churn@{number}")
            url = re.sub(r"\{\w+\}", "sample-churn", url)
            for method in methods.keys() & {"get", "post"}:
                replies[method, url] = stack.http.request(method, url, json={}).text
    assert "example, row" in replies["post", "/api/v1/models/sample-churn@2/predict"]
    assert "remark" in replies["get", "/api/v1/models/sample-churn@1/openapi.json"]
    assert "forbidden" in replies["get", "/api/v1/models/sample-churn/versions/1/sample"]
    assert quoting(replies) == set()


def test_a_model_that_answers_otherwise_on_the_server_never_becomes_ready(manager):
    def by_index(frame):
        return frame.assign(income=frame.index)

    model = make_pipeline(FunctionTransformer(by_index), LogisticRegression())
    model.fit(FRAME[["income"]], FRAME.index > 20)
    with pytest.raises(
        BatchlineError, match=r"example, row \d+, output '\w+': the server's answer"
    ):
        manager.register("sample-index", model, example=FRAME, trust_code=True)


def test_a_file_is_an_example_for_the_command_the_api_and_the_admin(
    stack, manage, log_in, tmp_path
):
    model = models.linear_onnx(tmp_path / "model")
    table = pd.DataFrame({"größe": [1.5, 2], "b": [3, 4], "c": [5, 6], "d": [7, 8], "kind": SECRET})
    table.to_csv(tmp_path / "train.csv", sep=";", decimal=",", encoding="cp1252")
    table.to_excel(tmp_path / "train.xlsx", index=False)
    table.to_parquet(tmp_path / "train.parquet")

    def files(name):
        return {
            "file": ("model.onnx", model.read_bytes()),
            "example": (name, (tmp_path / name).read_bytes()),
        }

    options = ["--example", tmp_path / "train.csv", "--encoding", "cp1252"]
    remote = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    stack.cli("register", "sample-file", model, *options, env=remote)
    manage.post(
        "models/sample-file/versions",
        files=files("train.parquet"),
        data={"keep_rows": "false"},
        timeout=60,
    )
    browser = log_in("publisher")
    form = {"name": "sample-file"} | token(browser)
    browser.post("/admin/registry/modelversion/add/", data=form, files=files("train.xlsx"))

    for number, rows in ((1, 2), (2, 0), (3, 2)):
        version = settled(stack, manage, f"models/sample-file/versions/{number}")
        assert version["signature"]["inputs"][0]["columns"] == ["größe", "b", "c", "d"]
        assert version["sample"] == {"rows": rows, "answers": 0}
        sample = manage.get(f"models/sample-file/versions/{number}/sample").json()
        assert sorted(row["cells"]["größe"] for row in sample.get("rows", ())) == [1.5, 2][:rows]
        assert SECRET not in str(sample)
    assert list((stack.home / "scratch").iterdir()) == []
