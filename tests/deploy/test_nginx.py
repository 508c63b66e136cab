"""The Compose file's commands and settings as plain processes, behind real nginx with TLS."""

import os
import shutil
import ssl
from types import SimpleNamespace

import grpc
import httpx
import pytest

from batchline.codecs.oip.schema import SCHEMA
from tests.deploy.files import SERVICES, environment, prepare_compose
from tests.support import models
from tests.support.generation import ENDLESS, register_letters, streaming
from tests.support.processes import Process, free_ports, wait_until

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.servers,
    pytest.mark.skipif(not NGINX, reason="needs nginx"),
]

PASSWORD = "correct horse battery"
MAIN = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    include nginx.conf;
}
"""


@pytest.fixture(scope="module")
def site(make_module_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx") / "deploy"
    variables = environment("web", prepare_compose(folder))
    # The home's own stores stand in for the other containers.
    for store in ("DATABASE", "REDIS", "STORAGE"):
        del variables[f"BATCHLINE_{store}_URL"]
    stack = make_module_stack(start=False, **variables)
    stack.start_redis()
    stack.cli(*SERVICES["migrate"]["command"])
    stack.migrate()
    stack.start(*SERVICES["worker"]["command"])
    tls, http, rpc = free_ports(3)
    here = {"0.0.0.0": "127.0.0.1", "50051": rpc}
    stack.start_web(*(here.get(word, word) for word in SERVICES["web"]["command"][1:]), port=http)
    admin = ["--noinput", "--username", "admin", "--email", ""]
    stack.cli("manage", "createsuperuser", *admin, env={"DJANGO_SUPERUSER_PASSWORD": PASSWORD})

    config = (folder / "nginx.conf").read_text().replace("/etc/nginx/", f"{folder}/")
    for old, port in (("web:8000", http), ("web:50051", rpc), ("443", tls)):
        config = config.replace(f" {old}", f" 127.0.0.1:{port}")
    (folder / "nginx.conf").write_text(config)
    (folder / "main.conf").write_text(MAIN)
    nginx = Process([NGINX, "-p", folder, "-c", "main.conf", "-e", "stderr"], folder / "log")
    stack.processes.append(nginx)

    certificate, url = folder / "tls/server.crt", f"https://localhost:{tls}"
    options = {"verify": ssl.create_default_context(cafile=certificate), "trust_env": False}
    stack.http.close()
    stack.url, stack.http = url, httpx.Client(base_url=url, timeout=90, **options)
    stack.use_keys(stack.key, stack.manage_key)
    nginx.wait_until(lambda: stack.status_of("/readyz") == 200, "it is ready")
    with httpx.Client(base_url=url, timeout=90, headers={"Origin": url}, **options) as browser:
        yield SimpleNamespace(stack=stack, browser=browser, certificate=certificate, port=tls)


def post_form(browser, path, fields, **more):
    browser.get(path).raise_for_status()
    fields = fields | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]}
    return browser.post(path, data=fields, **more)


def test_an_admin_logs_in_and_uploads_a_model_that_then_answers(site, tmp_path):
    stack, browser = site.stack, site.browser
    reply = post_form(browser, "/admin/login/", {"username": "admin", "password": PASSWORD})
    assert reply.status_code == 302
    assert all(cookie.secure for cookie in browser.cookies.jar)
    assert "strict-transport-security" in reply.headers
    assert browser.get("/static/admin/css/base.css").status_code == 200

    # Past nginx's default limit of 1 MiB.
    model = models.scale_onnx(tmp_path, 3).read_bytes()
    files = [("file", ("model.onnx", model)), ("file", ("notes.txt", bytes(3 * 2**20)))]
    reply = post_form(browser, "/admin/registry/modelversion/add/", {"name": "triple"}, files=files)
    assert reply.status_code == 302
    wait_until(lambda: stack.predict("triple", {"x": 2}).status_code == 200)
    assert stack.predict("triple", {"x": 2}).json()["results"][0]["outputs"] == {"y": 6}

    request = SCHEMA.ModelInferRequest(model_name="triple")
    request.inputs.add(name="x", datatype="FP32", shape=[1]).contents.fp32_contents.append(2)
    trust = grpc.ssl_channel_credentials(site.certificate.read_bytes())
    with grpc.secure_channel(f"localhost:{site.port}", trust) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        metadata = [("authorization", f"Bearer {stack.key}")]
        answer = infer(request.SerializeToString(), metadata=metadata, timeout=60)
    assert SCHEMA.ModelInferResponse.FromString(answer).model_name == "triple"


def test_tokens_arrive_while_the_model_still_generates(site):
    stack = site.stack
    register_letters(stack, "letters")

    def queued():
        return sum(queue["items"] for queue in stack.http.get("/api/v1/status").json()["queues"])

    with streaming(stack, "letters", "slow", max_new_tokens=ENDLESS) as events:
        assert next(events)["data"]["text"] == "s"
        assert queued() == 1
    wait_until(lambda: queued() == 0, "the hang-up to pass through nginx", timeout=25)


def test_another_host_name_is_refused(site):
    assert site.browser.get("/admin/", headers={"Host": "example.com"}).status_code == 400


def test_a_caller_cannot_choose_the_address_that_its_guesses_count_against(site):
    site.browser.cookies.clear()
    guess = {"username": "nobody", "password": "wrong"}
    replies = [
        post_form(site.browser, "/admin/login/", guess, headers={"X-Forwarded-For": f"192.0.2.{n}"})
        for n in range(6)
    ]
    assert [reply.status_code for reply in replies] == [200] * 5 + [429]


def test_a_flood_of_log_ins_is_slowed(site):
    assert 429 in [site.browser.post("/admin/login/").status_code for _ in range(30)]
