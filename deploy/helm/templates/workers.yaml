{{- range $name, $pool := include "batchline.pools" . | fromJson }}
{{- $labels := include "batchline.labels" (list $ $pool.object) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $pool.object }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- /* Where KEDA sets the number, an upgrade must not reset it. */}}
  {{- if not $pool.scales }}
  replicas: {{ $pool.maxReplicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $pool.rollingUpdate }}
  minReadySeconds: 5
  # An environment may take 30 minutes to build, and its version 10 more to load.
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      {{- include "batchline.pod" (list $ $pool) | nindent 6 }}
      # The pod's first process then collects what a killed model leaves behind.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ $pool.terminationGracePeriodSeconds }}
      containers:
        - name: worker
          args: [worker, --pool, {{ quote $name }}, --host, 0.0.0.0, --health-port, "8001"]
          {{- include "batchline.container" (list $ $pool) | nindent 10 }}
          ports:
            - {name: health, containerPort: 8001}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # It passes once the worker has loaded what the others of its pool hold.
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $pool.object }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  # Or a worker that cannot load a version would keep its node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
