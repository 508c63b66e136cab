{{- $labels := include "batchline.labels" (list . "web") -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-web
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.web.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson .Values.web.rollingUpdate }}
  minReadySeconds: 5
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson .Values.web.podAnnotations }}
    spec:
      {{- include "batchline.pod" (list . .Values.web) | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.settings.BATCHLINE_SHUTDOWN_SECONDS | default 35 | int | add 20 }}
      containers:
        - name: web
          args: [serve, --host, 0.0.0.0, --grpc-port, "50051"]
          {{- include "batchline.container" (list . .Values.web) | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # Not /readyz, which fails on all pods together when no worker runs.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          lifecycle:
            # New connections still arrive until every node has dropped this pod's address.
            preStop:
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-web
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
