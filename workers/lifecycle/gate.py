"""Runs the gate of an alias move: the version must load and pass its examples before it serves.

One worker leads the gate, and every worker that will serve the version loads it ahead of the move.
"""

import time
from collections.abc import Sequence
from contextlib import suppress

from batchline.core.errors import BatchlineError, Conflict, RetryLater
from batchline.core.versions import Version
from registry.models import AliasMove, Warming
from registry.redis_client import workers_of
from registry.releases import aliases, gates
from workers.lifecycle.examples import check_examples
from workers.lifecycle.gate_runner import GateRunner
from workers.lifecycle.model_cache import ModelCache
from workers.lifecycle.pipeline_gate import try_pipeline, wait_until_awake

# A gate that kills its worker must not do so for ever.
_MAX_ATTEMPTS = 5
# A worker that has not begun by then is stuck, or of an older release; it loads on demand.
_SILENT_SECONDS = 15


class Gate:
    """Does one worker's part in the gates of alias moves, as their leader or as a follower."""

    def __init__(self, worker: str, pool: str, model_cache: ModelCache) -> None:
        self._worker = worker
        self._pool = pool
        self._model_cache = model_cache

    def lead(self, move: AliasMove) -> None:
        """Load the version, wait for the other workers, run the examples, and finish the move.

        The move fails if any of that does. Raise, with the move still pending, if it should be
        tried again.
        """
        attempt = gates.count_attempt(move)
        try:
            if attempt > _MAX_ATTEMPTS:
                raise Conflict(f"a worker stopped during its gate, {_MAX_ATTEMPTS} times")
            version = gates.candidate_of(move)
            models = gates.models_of(version)
            self._warm(move, [model for model in models if model.config.pool == self._pool])
            wait_until_awake({model.config.pool for model in models} - {self._pool})
            self._wait_for_others(move, models)
            if version.inspection.graph:
                try_pipeline(version, self._model_cache)
            else:
                check_examples(GateRunner(version), version.config.examples)
        except BatchlineError as error:
            if isinstance(error, RetryLater) and attempt < _MAX_ATTEMPTS:
                raise
            aliases.finish_move(move, str(error))
        else:
            aliases.finish_move(move)

    def follow(self, move: AliasMove) -> None:
        """Load what another worker's gate needs, unless that would evict a loaded model."""
        # A failure is in this worker's report, or else the leader meets it too.
        with suppress(BatchlineError):
            models = gates.models_of(gates.candidate_of(move))
            if ours := [model for model in models if model.config.pool == self._pool]:
                self._warm(move, ours, evict=False)

    def _warm(self, move: AliasMove, models: Sequence[Version], evict: bool = True) -> None:
        """Load the models, and report to the leader how that went."""
        gates.report(move, self._worker, Warming.Status.LOADING)
        status, error = Warming.Status.WARM, ""
        try:
            for model in models:
                if evict or self._model_cache.has_capacity(model):
                    self._model_cache.load(model.uid).result()
                else:
                    status = Warming.Status.NO_ROOM
        except Exception as failure:
            status, error = Warming.Status.FAILED, str(failure)
            # An outage says nothing of the version: the leader tries again, the others on demand.
            if isinstance(failure, RetryLater) or not isinstance(failure, BatchlineError):
                status = Warming.Status.SKIPPED
            raise
        finally:
            gates.report(move, self._worker, status, error)

    def _wait_for_others(self, move: AliasMove, models: Sequence[Version]) -> None:
        """Wait for every worker of the models' pools to report. Raise if one failed to load."""
        pools = {model.config.pool for model in models}
        started, pause = time.monotonic(), 0.02
        patience = _SILENT_SECONDS + sum(m.config.batching.load_timeout_ms for m in models) / 1000
        while gates.is_pending(move):
            workers = workers_of(pools)
            live = {worker.id for worker in workers if worker.takes_work}
            reports = {report.worker: report for report in move.warmings.all()}
            for name, report in reports.items():
                if report.status == Warming.Status.FAILED:
                    raise Conflict(report.error, f"on the worker {name}")
            loading = [
                n for n in live & set(reports) if reports[n].status == Warming.Status.LOADING
            ]
            silent, waited = live - set(reports), time.monotonic() - started
            if not loading and (not silent or waited > _SILENT_SECONDS):
                for name in silent:
                    gates.report(move, name, Warming.Status.SKIPPED, "it did not answer")
                return
            if waited > patience:
                raise Conflict("not loaded within load_timeout_ms", f"on the worker {loading[0]}")
            time.sleep(pause)
            pause = min(pause * 1.3, 0.5)
