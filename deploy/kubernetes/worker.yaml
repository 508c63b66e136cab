# The pool "default". For another, copy this and autoscaler.yaml, and change the names and the pool.
apiVersion: apps/v1
kind: Deployment
metadata: {name: batchline-worker}
spec:
  selector:
    matchLabels: {app: batchline-worker}
  template:
    metadata:
      labels: {app: batchline-worker}
    spec:
      automountServiceAccountToken: false
      # Or the Service would set variables such as BATCHLINE_PORT in every pod.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # The pod's first process then collects what a killed model leaves behind.
      shareProcessNamespace: true
      # A little more than a version's default run_timeout_ms.
      terminationGracePeriodSeconds: 135
      containers:
        - name: worker
          image: batchline
          args: [worker, --pool, default]
          envFrom:
            - configMapRef: {name: batchline}
            - secretRef: {name: batchline}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # Each pod builds its versions' environments in its ephemeral storage.
          # With the CUDA image, add nvidia.com/gpu: 1 to the limits.
          resources:
            requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 20Gi}
            limits: {memory: 4Gi}
