# This runs while the old pods still serve. If it fails, Helm changes nothing else.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-migrate
  labels: {{- include "batchline.labels" (list . "migrate") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {{- include "batchline.labels" (list . "migrate") | nindent 8 }}
    spec:
      {{- include "batchline.pod" (list . .Values.web) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          args: [manage, migrate]
          {{- include "batchline.container" (list . .Values.web) | nindent 10 }}
