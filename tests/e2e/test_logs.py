"""What real models print and raise reaches their logs, through a real worker."""

import json

import pytest

import batchline
from tests.support import models
from tests.support.processes import wait_until

PREDICT = """
if 15 in x:
    raise ValueError("cannot take fifteen")
if 7 in x:
    print("printed seven")
    import logging
    logging.getLogger("mine").info("logged seven")
    os.write(2, b"\\x1b[31mnative seven\\x1b[0m\\n")
if 13 in x:
    print("last words")
    os._exit(1)
return {"y": x * 2}
"""


@pytest.fixture(scope="module")
def logged(stack):
    """`logged(ref)` gives the texts of a version's log, as a remote client reads them."""
    with batchline.Client(stack.url, stack.manage_key) as client:
        yield lambda ref: [line["text"] for line in client.logs(ref)["lines"]]


@pytest.fixture(scope="module")
def talker(stack, tmp_path_factory):
    source = models.python_model(tmp_path_factory.mktemp("talker"), PREDICT, 'print("loading")')
    return stack.register("log-talker", source, models.config("INT64"), trust_code=True)


def test_what_a_model_prints_is_in_its_log_and_the_workers(stack, talker, logged):
    assert "loading" in logged(talker)
    stack.predict(talker, {"x": 7}).raise_for_status()
    expected = {"printed seven", "INFO mine: logged seven", "native seven"}
    wait_until(lambda: expected <= set(logged(talker)), "the lines")
    remote = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    for env in ({}, remote):
        assert "  printed seven\n" in stack.cli("logs", "log-talker", env=env).stdout
    own = [json.loads(line) for line in stack.up.log.splitlines() if "printed seven" in line]
    assert [(line["logger"], line["version"]) for line in own] == [("workers.output", talker)]


def test_an_items_exception_is_in_the_log_with_its_traceback(stack, talker, logged):
    request = stack.predict(talker, {"x": 15}).json()["id"]
    failure = f"request {request}: model_error: ValueError: cannot take fifteen"
    wait_until(lambda: failure in logged(talker), "the request's id")
    wait_until(lambda: "ValueError: cannot take fifteen" in logged(talker), "the traceback")
    assert any('model.py", line' in text and "in predict" in text for text in logged(talker))


def test_the_last_words_of_a_model_that_exits_are_in_its_log(stack, talker, logged):
    stack.predict(talker, {"x": 13})
    wait_until(lambda: "last words" in logged(talker), "the line")


def test_a_version_has_its_traceback_as_soon_as_it_has_failed(stack, tmp_path, logged):
    source = models.python_model(tmp_path, load='print("trying")\nraise KeyError("weights")')
    with (
        batchline.Client(stack.url, stack.manage_key) as client,
        pytest.raises(batchline.BatchlineError, match="log-broken@1 failed"),
    ):
        client.register("log-broken", source, config=models.config("INT64"), trust_code=True)
    texts = logged("log-broken")
    assert {"trying", "KeyError: 'weights'"} <= set(texts)
    assert any('model.py", line' in text and "in load" in text for text in texts)
    assert any(text.startswith("failed: ") and "weights" in text for text in texts)
