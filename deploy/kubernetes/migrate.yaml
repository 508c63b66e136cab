# Web and worker pods refuse to start until this has run, and Kubernetes tries them again.
apiVersion: batch/v1
kind: Job
metadata: {name: batchline-migrate}
spec:
  # A Job cannot be changed, so it makes way for that of the next upgrade.
  ttlSecondsAfterFinished: 60
  template:
    spec:
      automountServiceAccountToken: false
      # Or the Service would set variables such as BATCHLINE_PORT in every pod.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      restartPolicy: OnFailure
      containers:
        - name: migrate
          image: batchline
          args: [manage, migrate]
          envFrom:
            - configMapRef: {name: batchline}
            - secretRef: {name: batchline}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
