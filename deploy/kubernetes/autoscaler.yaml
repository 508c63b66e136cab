# KEDA reads the queue's depth from /metrics itself, so this needs no Prometheus.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: batchline-worker}
spec:
  scaleTargetRef: {name: batchline-worker}
  # Not 0: a new version or a moved alias waits for a worker, and queues no item.
  minReplicaCount: 1
  maxReplicaCount: 20
  triggers:
    - type: metrics-api
      authenticationRef: {name: batchline-metrics}
      metadata:
        # KEDA runs in a namespace of its own, so the address names batchline's.
        url: http://batchline.batchline.svc:8000/metrics
        format: prometheus
        valueLocation: batchline_pool_items{pool="default"}
        # Items for each worker, waiting or running: two full batches of the default size.
        targetValue: "128"
        authMode: bearer
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: batchline-metrics}
spec:
  secretTargetRef:
    - {parameter: token, name: batchline-metrics, key: key}
