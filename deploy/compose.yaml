# One machine: nginx with TLS, the web tier, workers, PostgreSQL and Redis.
# docs/howto/production.md makes the .env file and the tls folder that it needs.
name: batchline

x-batchline: &batchline
  image: batchline
  pull_policy: never
  init: true
  restart: unless-stopped
  volumes: [artifacts:/artifacts]
  environment:
    BATCHLINE_DATABASE_URL: postgres://batchline:${POSTGRES_PASSWORD:?set it in .env}@postgres/batchline
    BATCHLINE_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    BATCHLINE_STORAGE_URL: file:///artifacts
    BATCHLINE_SECRET_KEY: ${BATCHLINE_SECRET_KEY:?set it in .env}
    BATCHLINE_ALLOWED_HOSTS: ${BATCHLINE_ALLOWED_HOSTS:?set it in .env}
    BATCHLINE_HTTPS: "1"
    BATCHLINE_PATH_PREFIX: ${BATCHLINE_PATH_PREFIX:-}
    BATCHLINE_OIDC_ISSUER: ${BATCHLINE_OIDC_ISSUER:-}
    BATCHLINE_OIDC_CLIENT_ID: ${BATCHLINE_OIDC_CLIENT_ID:-}
    BATCHLINE_OIDC_CLIENT_SECRET: ${BATCHLINE_OIDC_CLIENT_SECRET:-}
    BATCHLINE_OIDC_GROUPS: ${BATCHLINE_OIDC_GROUPS:-}
    BATCHLINE_OIDC_SUPERUSERS: ${BATCHLINE_OIDC_SUPERUSERS:-}
    BATCHLINE_OIDC_GROUPS_CLAIM: ${BATCHLINE_OIDC_GROUPS_CLAIM:-}
    BATCHLINE_OIDC_EXTRA_SCOPES: ${BATCHLINE_OIDC_EXTRA_SCOPES:-}
    BATCHLINE_OIDC_SESSION_SECONDS: ${BATCHLINE_OIDC_SESSION_SECONDS:-}
    BATCHLINE_OIDC_KEY_DAYS: ${BATCHLINE_OIDC_KEY_DAYS:-}
    BATCHLINE_PASSWORDS: ${BATCHLINE_PASSWORDS:-}
    BATCHLINE_ALLOW_CODE: ${BATCHLINE_ALLOW_CODE:-0}
    BATCHLINE_ALLOWED_URLS: ${BATCHLINE_ALLOWED_URLS:-}
    BATCHLINE_CALLBACK_URLS: ${BATCHLINE_CALLBACK_URLS:-}
    BATCHLINE_CALLBACK_SECRETS: ${BATCHLINE_CALLBACK_SECRETS:-}
    BATCHLINE_BUILD: ${BATCHLINE_BUILD:-1}
    BATCHLINE_PACKAGE_INDEX: ${BATCHLINE_PACKAGE_INDEX:-}
    BATCHLINE_ENVIRONMENTS: /environments
    BATCHLINE_TRACES_URL: ${BATCHLINE_TRACES_URL:-}
    BATCHLINE_WORKER_MEMORY_BYTES: ${BATCHLINE_WORKER_MEMORY_BYTES:-}
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  nginx:
    image: nginx:1.28
    restart: unless-stopped
    ports: ["443:443"]
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
      - ./tls:/etc/nginx/tls:ro
    depends_on:
      # nginx looks up the address of `web` only when it starts.
      web: {condition: service_healthy, restart: true}

  web:
    <<: *batchline
    command: [serve, --host, 0.0.0.0, --processes, "2", --grpc-port, "50051"]
    stop_grace_period: 50s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s
      start_period: 60s

  worker:
    <<: *batchline
    command: [worker, --device, cpu]
    # The replicas share their environments, which then also outlive a new image.
    volumes: [artifacts:/artifacts, environments:/environments]
    stop_grace_period: 135s
    deploy: {replicas: 2}

  migrate:
    <<: *batchline
    command: [manage, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: batchline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, since the server that first makes the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, batchline]
      interval: 3s
      start_period: 60s

  redis:
    image: valkey/valkey:9
    restart: unless-stopped
    command:
      - valkey-server
      - --requirepass
      - ${REDIS_PASSWORD:?set it in .env}
      - --appendonly
      - "yes"
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: [redis:/data]
    healthcheck:
      test: [CMD-SHELL, valkey-cli ping | grep -q PONG]
      interval: 3s
      start_period: 60s

volumes:
  artifacts:
  environments:
  postgres:
  redis:
