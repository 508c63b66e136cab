apiVersion: apps/v1
kind: Deployment
metadata: {name: batchline-web}
spec:
  replicas: 2
  selector:
    matchLabels: {app: batchline-web}
  template:
    metadata:
      labels: {app: batchline-web}
    spec:
      automountServiceAccountToken: false
      # Or the Service would set variables such as BATCHLINE_PORT in every pod.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 55
      containers:
        - name: web
          image: batchline
          args: [serve, --host, 0.0.0.0, --grpc-port, "50051"]
          envFrom:
            - configMapRef: {name: batchline}
            - secretRef: {name: batchline}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # Not /readyz, which fails on all pods together when no worker runs.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 60
            timeoutSeconds: 10
          lifecycle:
            # New connections still arrive until every node has dropped this pod's address.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: batchline}
spec:
  selector: {app: batchline-web}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: batchline-web}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: batchline-web}
