"""An installation under /tools/ml with single sign-on and no passwords, in a real browser.

It is reached through deploy/nginx.conf, which keeps the prefix or removes it.
"""

import re
import ssl
from urllib.parse import urljoin

import httpx
import pytest
from playwright.sync_api import expect

import batchline
from tests.deploy.files import prepare_compose
from tests.deploy.test_nginx import MAIN, NGINX
from tests.support.browser import open_browser
from tests.support.models import scale_onnx
from tests.support.processes import Process, free_ports, wait_until
from tests.support.provider import running_provider

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not NGINX, reason="needs nginx"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
expect.set_options(timeout=60_000)

PREFIX = "/tools/ml"
# In place of the file's `location /`.
LOCATIONS = {
    "kept": f"location {PREFIX}/ {{\n        proxy_pass http://batchline;",
    "removed": f"location {PREFIX}/ {{\n        proxy_pass http://batchline/;",
}
PROXIES = ["kept", pytest.param("removed", marks=pytest.mark.servers)]


@pytest.fixture(scope="module", params=PROXIES)
def site(request, make_module_stack, tmp_path_factory):
    """A stack whose `url` has the prefix, with its `provider`."""
    port, tls = free_ports(2)
    origin = f"https://localhost:{tls}"
    with running_provider() as provider:
        client_id, secret = provider.add_client(f"{origin}{PREFIX}/admin/login/callback/")
        stack = make_module_stack(
            start=False,
            BATCHLINE_PATH_PREFIX=f"{PREFIX}/",
            BATCHLINE_HTTPS=1,
            BATCHLINE_OIDC_ISSUER=provider.url,
            BATCHLINE_OIDC_CLIENT_ID=client_id,
            BATCHLINE_OIDC_CLIENT_SECRET=secret,
            BATCHLINE_OIDC_GROUPS="eng=publisher",
            BATCHLINE_PASSWORDS=0,
        )
        stack.start_up(port=port)
        stack.provider, stack.url = provider, f"{origin}{PREFIX}"
        folder = tmp_path_factory.mktemp("nginx") / "deploy"
        _start_nginx(stack, folder, LOCATIONS[request.param], port, tls)
        stack.http.base_url = stack.url
        wait_until(lambda: stack.status_of("/readyz") == 200)
        stack.register("double", scale_onnx(tmp_path_factory.mktemp("double")))
        yield stack


def _start_nginx(stack, folder, location, port, tls):
    prepare_compose(folder)
    config = (folder / "nginx.conf").read_text().replace("/etc/nginx/", f"{folder}/")
    for old, new in (("web:8000", port), ("web:50051", port), ("443", tls)):
        config = config.replace(f" {old}", f" 127.0.0.1:{new}")
    config, found = re.subn(r"location / \{\s+proxy_pass http://batchline;", location, config)
    assert found
    (folder / "nginx.conf").write_text(config)
    (folder / "main.conf").write_text(MAIN)
    command = [NGINX, "-p", folder, "-c", "main.conf", "-e", "stderr"]
    stack.processes.append(Process(command, folder / "log"))
    stack.certificate = folder / "tls/server.crt"
    trust = ssl.create_default_context(cafile=stack.certificate)
    stack.http.close()
    stack.http = httpx.Client(timeout=90, trust_env=False, verify=trust)
    stack.use_keys(stack.key, stack.manage_key)


def test_a_person_logs_in_at_the_provider_and_never_leaves_the_prefix(site, tmp_path):
    assert "Password" not in site.up.log
    assert all(site.up.url + PREFIX + end in site.up.log for end in ("/admin/", "/api/v1/status"))
    strays, root = [], urljoin(site.url, "/")

    def note(response):
        inside = response.url.startswith((f"{site.url}/", site.provider.url))
        if not inside or (response.status >= 400 and site.url in response.url):
            strays.append((response.status, response.url))

    def log_in():
        page.get_by_role("button", name="Log in with single sign-on").click()
        page.get_by_placeholder("sub").fill("u1")
        page.get_by_role("button", name="Authorize", exact=True).click()

    with open_browser() as browser:
        context = browser.new_context(ignore_https_errors=True, reduced_motion="reduce")
        context.set_default_timeout(60_000)
        # The provider's page would load its styles from the internet.
        context.route(re.compile(r"^https?://(?!localhost:|127\.0\.0\.1:)"), lambda r: r.abort())
        # Those of another Django site on this host.
        others = [{"name": name, "value": "x" * 32} for name in ("sessionid", "csrftoken")]
        others.append({"name": "messages", "value": "theirs"})
        context.add_cookies([cookie | {"url": root} for cookie in others])
        page = context.new_page()
        page.on("response", note)
        page.on("pageerror", lambda error: strays.append(error))

        site.provider.set_person("u1", preferred_username="ann", groups=["<b>sales</b>"])
        page.goto(f"{site.url}/admin/registry/registeredmodel/add/")
        expect(page.get_by_label("Password")).to_have_count(0)
        log_in()
        expect(page.locator(".messagelist")).to_contain_text("these: <b>sales</b>.")
        at_root = {cookie["name"]: cookie["value"] for cookie in context.cookies(root)}
        assert at_root == {cookie["name"]: cookie["value"] for cookie in others}

        site.provider.set_person("u1", preferred_username="ann", groups=["eng"])
        log_in()
        page.get_by_role("textbox", name="Name").fill("triple")
        page.get_by_label("Files", exact=True).set_input_files(scale_onnx(tmp_path, 3))
        page.get_by_role("button", name="Upload and register").click()
        expect(page.locator("#status")).to_have_text("ready")
        expect(page.locator("#user-tools")).to_contain_text("ann")

        page.get_by_role("link", name="Try it").click()
        page.get_by_label("x", exact=True).fill("14")
        page.get_by_role("button", name="Run").click()
        expect(page.locator("#result.answered")).to_contain_text("42")
        expect(page.locator("main")).to_contain_text(f"curl {site.url}/api/v1/models/triple")
        links = page.evaluate("[...document.links].map((link) => link.href)")
        assert [link for link in links if not link.startswith((f"{site.url}/", "data:"))] == []

        page.get_by_role("link", name="API docs of").click()
        expect(page.locator(".servers")).to_contain_text(PREFIX)
        page.goto(f"{site.url}/")
        page.get_by_role("button", name="Log out").click()
        page.goto(f"{site.url}/admin")
        expect(page).to_have_url(f"{site.url}/admin/login/?next={PREFIX}/admin/")
    assert not strays


def test_every_link_in_a_reply_leads_back_under_the_prefix(site, tmp_path):
    def call(method, path, **sent):
        return site.http.request(method, f"/api/v1/{path}", headers=site.manage_headers, **sent)

    model = {"file": ("model.onnx", scale_onnx(tmp_path).read_bytes())}
    rows = {"files": {"file": ("rows.csv", b"x,y\n1,2\n")}, "data": {"label": "y"}}
    replies = [
        call("POST", "models/double/versions", files=model),
        call("POST", "models/double/requests", json={"items": [{"inputs": {"x": 1}}]}),
        call("POST", "models/double/datasets", **rows),
    ]
    links = [urljoin(site.url, reply.headers["Location"]) for reply in replies]
    links.append(call("GET", "models/double/versions?limit=1").json()["next"])
    for link in links:
        assert link.startswith(f"{site.url}/api/v1/")
        assert site.http.get(link, headers=site.manage_headers).is_success
    assert site.http.get("/api/schema/").json()["servers"] == [{"url": PREFIX}]


def test_the_client_and_other_protocols_work_under_the_prefix(site, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(site.certificate))
    with batchline.Client(site.url, site.manage_key) as client:
        assert client.predict("double@1", {"x": 2})[0].outputs["y"] == 4
        assert client.versions("double")
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [3]}
    for url in (site.url, site.up.url + PREFIX):
        reply = site.http.post(f"{url}/v2/models/double/infer", json={"inputs": [tensor]})
        assert reply.json()["outputs"][0]["data"] == [6]
    assert site.http.get("/metrics").status_code == 200
    # As the chart's probes and autoscalers ask, with no prefix and no TLS.
    for path in ("/healthz", "/api/v1/pools/default"):
        assert site.status_of(path, site.up.url) == 200


def test_another_sites_log_in_is_not_passed_to_batchline(site):
    assert site.http.post(urljoin(site.url, "/admin/login/")).status_code == 404
