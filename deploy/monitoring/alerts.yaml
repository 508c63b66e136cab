# Every web process reports the whole installation, so `max` comes before any `sum`. That keeps the
# figures right when Prometheus scrapes several of them.
groups:
  - name: batchline
    rules:
      - alert: BatchlineDown
        expr: absent(batchline_workers)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: /metrics does not answer. Check the web tier, Redis and the scraper's key.

      - alert: BatchlineNoWorker
        expr: |
          max by (pool) (batchline_workers) == 0 and max by (pool) (batchline_pool_items) > 0
          unless max by (pool) (batchline_pool_sleeping) == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Items wait in the pool {{ $labels.pool }}, which has no worker.

      - alert: BatchlineCallersWait
        expr: max by (model) (batchline_queue_oldest_seconds{lane="live"}) > 10
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Callers of {{ $labels.model }} wait over 10 s. Add workers to its pool.

      - alert: BatchlineItemsFail
        expr: |
          sum by (model) (max by (model, version, outcome) (rate(batchline_items_total{
            outcome=~"model_error|invalid_output|worker_crashed|deadline_exceeded"}[5m])))
          / sum by (model) (max by (model, version, outcome) (rate(batchline_items_total[5m])))
          > 0.05
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Over 5% of the items of {{ $labels.model }} fail, not counting bad input.

      - alert: BatchlineOverloaded
        expr: max by (model) (rate(batchline_refused_total{code="unavailable"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} get 503. Check its workers and Redis's memory.

      - alert: BatchlineBacklog
        expr: max by (model) (batchline_queue_oldest_seconds{lane="background"}) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Stored requests for {{ $labels.model }} have waited over an hour.
