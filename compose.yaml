name: perdure

x-perdure: &perdure
  build: .
  init: true
  restart: unless-stopped
  env_file: .env
  environment:
    PERDURE_URL: postgresql://perdure:${POSTGRES_PASSWORD:?set it in .env}@postgres/perdure
    PERDURE_REDIS: redis://redis
    PERDURE_DRAIN: "30"
  # Longer than the drain, or a stop would kill effects in flight.
  stop_grace_period: 45s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - type: bind
      source: ./perdure.toml
      target: /app/perdure.toml
      read_only: true
      bind: { create_host_path: false }
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

services:
  gateway:
    <<: *perdure
    command: [serve, --no-worker, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz', timeout=4)"]
      interval: 10s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *perdure
    command: [worker]
    deploy: { replicas: 2 }
    healthcheck:
      test: [CMD, perdure, runs, --agent, health-check]
      interval: 60s
      timeout: 20s
      start_period: 30s

  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql"]
    shm_size: 256m
    healthcheck:
      # Over TCP, because the server that makes the database on first start listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, perdure]
      interval: 5s
      retries: 12

  redis:
    image: redis:8
    restart: unless-stopped
    # PostgreSQL has everything, so Redis keeps nothing on disk.
    command: [redis-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

volumes:
  postgres:
