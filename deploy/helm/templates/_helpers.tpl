{{/* Every pool's values, completed from `worker`, as JSON. */}}
{{- define "batchline.pools" -}}
{{- $pools := dict -}}
{{- range $name, $given := .Values.pools -}}
  {{- $pool := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $given) -}}
  {{- if gt (int $pool.minReplicas) (int $pool.maxReplicas) -}}
    {{- fail (printf "pools.%s: minReplicas is above maxReplicas" $name) -}}
  {{- end -}}
  {{- /* Kubernetes allows no "_" in a name, and KEDA no more than 54 characters. */ -}}
  {{- $object := printf "%s-worker-%s" $.Release.Name $name -}}
  {{- if not (regexMatch "^[a-z0-9-]{0,53}[a-z0-9]$" $object) -}}
    {{- $object = printf "%s-%s" ($object | replace "_" "-" | trunc 45) (sha256sum $object | trunc 8) -}}
  {{- end -}}
  {{- $_ := set $pool "object" $object -}}
  {{- $_ := set $pool "scales" (lt (int $pool.minReplicas) (int $pool.maxReplicas)) -}}
  {{- $_ := set $pool "sleeps" (and $pool.scales (eq (int $pool.minReplicas) 0)) -}}
  {{- $_ := set $pools $name $pool -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}

{{/* The labels that select one component's pods. Takes the root and the component's name. */}}
{{- define "batchline.labels" -}}
app.kubernetes.io/name: batchline
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* What every pod has. Takes the root and the component's values. */}}
{{- define "batchline.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
# Or the Service would set variables such as BATCHLINE_PORT in every pod.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- $shared := pick $values "serviceAccountName" "imagePullSecrets" "volumes" }}
{{- range $field, $value := merge $shared (pick (last .) "nodeSelector" "tolerations" "affinity") }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/*
What every container has. Takes the root and the component's values.
The variables are in the pod itself, so that changing one rolls the pods, and the migration, which
runs before anything else is updated, has the new ones.
*/}}
{{- define "batchline.container" -}}
{{- $root := first . -}}
{{- $own := last . -}}
{{- $sleeping := list -}}
{{- range $name, $pool := include "batchline.pools" $root | fromJson -}}
  {{- if $pool.sleeps }}{{ $sleeping = append $sleeping $name }}{{ end -}}
{{- end -}}
{{- $settings := dict "BATCHLINE_SCALE_TO_ZERO_POOLS" (join "," $sleeping) -}}
image: {{ $own.image | default $root.Values.image | required "image: name the image that you pushed" | quote }}
envFrom:
  - secretRef: {name: {{ quote $root.Values.secret }}}
env:
{{- range $name, $value := mergeOverwrite $settings $root.Values.settings ($own.settings | default dict) }}
  {{- /* Helm would print a large number as 1e+09, and Kubernetes would expand $(NAME). */}}
  - name: {{ quote $name }}
    value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
resources: {{ toJson $own.resources }}
{{- with $root.Values.volumeMounts }}
volumeMounts: {{ toJson . }}
{{- end }}
{{- end }}
