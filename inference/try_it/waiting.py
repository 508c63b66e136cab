"""Says why an item that was sent to a version has no result yet."""

from batchline.core.errors import BatchlineError
from batchline.core.versions import Version
from batchline.store.connection import REDIS_ERRORS, unavailable
from registry.redis_client import survey_all
from registry.releases.gates import models_of
from registry.versions.pools import why_unserved


def why_waiting(version: Version) -> str:
    """Return the likeliest cause, as a sentence. For a pipeline, that is the cause of a step."""
    try:
        models = models_of(version)
        workers, queues = survey_all()
    except BatchlineError as error:
        return f"It waits because {error}."
    except REDIS_ERRORS as error:
        return f"It waits because {unavailable(error)}."
    loaded = {uid for worker in workers for uid in worker.loaded}
    for model in models:
        queued = sum(q.items for q in queues if (q.version, q.lane) == (str(model), "live"))
        if not queued:
            continue
        if cause := why_unserved(model.config.pool):
            return f"It waits because {cause}."
        if all(worker.pool != model.config.pool for worker in workers):
            return f"It waits for a first worker of the pool {model.config.pool!r} to start."
        if model.uid not in loaded:
            return f"It waits for a worker to load {model}. A first load may download packages."
        if queued > 1:
            return f"It is one of {queued:,} items that wait for {model} or are running."
        return f"{model} is running it, or its worker is busy with other versions."
    return ""
