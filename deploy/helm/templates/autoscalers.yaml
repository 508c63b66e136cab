{{- $needed := false }}
{{- /* Without it, a prefix such as /api would be taken off the route itself. */}}
{{- $route := printf "/%s/api/v1/pools" (.Values.settings.BATCHLINE_PATH_PREFIX | default "" | toString | trim) | clean }}
{{- range $name, $pool := include "batchline.pools" . | fromJson }}
{{- if $pool.scales }}
{{- $needed = true }}
---
# KEDA asks the web tier itself, so this needs no Prometheus. It runs as many workers as the
# trigger that asks for most, and changes nothing while the web tier does not answer.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $pool.object }}
  labels: {{- include "batchline.labels" (list $ $pool.object) | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $pool.object }}}
  minReplicaCount: {{ $pool.minReplicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  {{- if $pool.sleeps }}
  pollingInterval: {{ $.Values.keda.pollingSeconds }}
  cooldownPeriod: {{ $pool.cooldownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: {{ $pool.scaleUpSeconds }}}
        scaleDown: {stabilizationWindowSeconds: {{ $pool.cooldownSeconds }}}
  triggers:
    {{- range $figure, $target := dict "backlog_seconds" $pool.backlogSeconds "live_seconds" $pool.liveSeconds "busy_workers" 1 }}
    - type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: {{ $.Release.Name }}-metrics}
      metadata:
        # KEDA runs in a namespace of its own, so the address names batchline's.
        url: http://{{ $.Release.Name }}.{{ $.Release.Namespace }}.svc:8000{{ $route }}/{{ $name }}?recent={{ mul 3 $.Values.keda.pollingSeconds }}
        valueLocation: {{ $figure }}
        targetValue: {{ toJson $target | quote }}
        {{- if eq $figure "busy_workers" }}
        # This trigger keeps the workers of a pool that keeps up. The backlog decides on the last one.
        activationTargetValue: "1"
        {{- end }}
        authMode: bearer
    {{- end }}
{{- end }}
{{- end }}
{{- if $needed }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "batchline.labels" (list . "autoscaler") | nindent 4 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ quote .Values.keda.secret }}, key: key}
{{- end }}
