# PostgreSQL, Redis and the bucket are yours to provide; see docs/howto/production.md.

# Required: the image that you built and pushed, with a tag that you change for each release.
image: ""
imagePullSecrets: []
# An existing service account for every pod, such as one with a role on the bucket.
serviceAccountName: ""

# An existing Secret, whose entries become variables of every pod. BATCHLINE_POOL_REDIS_URLS goes
# there too: the web pods need it as much as the pool's workers.
secret: batchline
# Any other variables of every pod, which win over the Secret's. Set BATCHLINE_PATH_PREFIX here, so
# that KEDA's address has it. docs/reference/settings.md lists batchline's.
settings:
  BATCHLINE_ALLOWED_HOSTS: models.example.com
  BATCHLINE_HTTPS: "1"
  BATCHLINE_CACHE_BYTES: "17179869184"

# For every pod, such as a certificate authority's file.
volumes: []
volumeMounts: []

web:
  replicas: 2
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Each pool gets a Deployment. Whatever it does not set is taken from `worker`.
pools:
  default:
    # Callers never wait for a first worker to start.
    minReplicas: 1
  # gpu:
  #   image: registry.example.com/batchline:1-cuda
  #   maxReplicas: 4
  #   resources: {limits: {nvidia.com/gpu: 1}}

worker:
  # KEDA keeps the pool between these. If they are equal, it is not needed.
  minReplicas: 0
  maxReplicas: 20
  # One worker for this many seconds of work: of any kind, or for callers who wait.
  backlogSeconds: 60
  liveSeconds: 1
  # How long a backlog must last before it adds to the first worker.
  scaleUpSeconds: 30
  # How long a worker is kept after it was last needed.
  cooldownSeconds: 300
  # Empty is the image above. If a pool names another, change both for each release.
  image: ""
  # Variables of the pool's workers alone.
  settings: {}
  # With no GPU to spare for a new pod, use {maxSurge: 0, maxUnavailable: 1}.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A little more than the longest run_timeout_ms of the pool's versions.
  terminationGracePeriodSeconds: 135
  # Each pod builds its versions' environments in its ephemeral storage.
  resources:
    requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 20Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

keda:
  # An existing Secret, whose entry `key` is an API key. KEDA reads the backlog with it.
  secret: batchline-metrics
  # How often KEDA looks whether a pool with no worker needs one.
  pollingSeconds: 5
