"""Makes one of everything that a route can name, all belonging to one model."""

from tests.support.models import scale_onnx

# The API would refuse their URL, and so does the sender: nothing is ever called.
_MESSAGES = """
from registry.deliveries import send
from registry.models import Webhook
for model in {models!r}:
    Webhook.objects.create(name=model, url={url!r}, model_names=[model])
    send({url!r}, "test", {{"model": model}}, model, uid=model)
"""


def make_rows(stack, *models):
    """Return each model's values for `Found.filled`. The manage key owns its request and job."""
    stack.python(_MESSAGES.format(models=models, url=f"{stack.url}/healthz"))
    return [_rows(stack, model) for model in models]


def _rows(stack, model):
    def api(method, path, **sent):
        reply = stack.http.request(method, f"/api/v1/{path}", headers=stack.manage_headers, **sent)
        assert reply.is_success, reply.text
        return reply.json()

    def wait(path, status):
        (stack.up or stack.web).wait_until(lambda: api("GET", path)["status"] == status, path)

    file = scale_onnx(stack.folder / f"{model}-source").read_bytes()
    for number in (1, 2):
        api("POST", f"models/{model}/versions", files={"file": ("model.onnx", file)})
        wait(f"models/{model}/versions/{number}", "ready")
    api("PUT", f"models/{model}/aliases/live/shadow", json={"version": 2})
    request = api("POST", f"models/{model}/requests", json={"items": [{"inputs": {"x": 1}}]})
    job = api("POST", "jobs", data={"model": model}, files={"file": ("rows.csv", b"x\n1\n")})
    wait(f"jobs/{job['id']}", "done")
    optimization = api("POST", f"models/{model}/optimizations", json={"version": 1})["id"]
    api("POST", f"models/{model}/optimizations/{optimization}/cancel")
    labelled = {"data": {"label": "y"}, "files": {"file": ("rows.csv", b"x,y\n1,2\n")}}
    api("POST", f"models/{model}/datasets", **labelled)
    evaluation = api("POST", f"models/{model}/evaluations", json={"version": 1, "dataset": "rows"})
    wait(f"models/{model}/evaluations/{evaluation['id']}", "done")
    terms = {"alias": "strict", "dataset": "rows", "metric": "mae", "max": 1}
    requirement = api("POST", f"models/{model}/requirements", json=terms)
    return {
        **dict.fromkeys(["model", "name", "ref", "deliveries/{id}"], model),
        **dict.fromkeys(["number", "version", "champion"], 1),
        "challenger": 2,
        "alias": "live",
        "any": "any",
        "pool": "default",
        "moves/{number}": api("GET", f"models/{model}/moves")["results"][0]["id"],
        "optimizations/{id}": optimization,
        "evaluations/{id}": evaluation["id"],
        "requirements/{number}": requirement["id"],
        "datasets/{name}": "rows",
        "keys/{name}": api("POST", "keys", json={"name": model, "models": [model]})["name"],
        "requests/{id}": request["id"],
        "lookup/{id}": request["id"],
        "jobs/{id}": job["id"],
    }
