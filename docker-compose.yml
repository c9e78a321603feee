# A whole farm on one machine. It has no built-in secrets: docs/deploying.md shows how to make .env.
name: slotwise

x-slotwise: &slotwise
  build: .
  restart: unless-stopped

x-once: &once
  <<: *slotwise
  restart: "no"

x-database: &database
  SLOTWISE_DATABASE_URL: postgresql://slotwise@postgres/slotwise
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}

x-server: &server
  <<: *database
  SLOTWISE_TLS_CA: /trust/ca.pem
  SLOTWISE_TLS_CERT: /keys/server.pem
  SLOTWISE_TLS_KEY: /keys/server-key.pem

x-set-up: &set-up
  tokens: {condition: service_completed_successfully}
  tls: {condition: service_completed_successfully}

x-probe: &probe
  interval: 10s
  timeout: 10s
  start_period: 30s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, max_wal_size=2GB, -c, autovacuum_naptime=5s]
    shm_size: 256m
    environment:
      POSTGRES_USER: slotwise
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      <<: *probe
      # Over TCP, which stays closed while the image is still creating the database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, slotwise]

  migrate:
    <<: *once
    command: [slotwise, migrate]
    environment: *database
    depends_on:
      postgres: {condition: service_healthy}

  tokens:
    <<: *once
    command:
      - sh
      - -ec
      - |
        slotwise token create admin --role admin --secret-from ADMIN_TOKEN
        slotwise token create workers --role worker --secret-from WORKER_TOKEN
        slotwise token create bots --role bot --secret-from BOT_TOKEN
    environment:
      <<: *database
      ADMIN_TOKEN: ${ADMIN_TOKEN:?set it in .env}
      WORKER_TOKEN: ${WORKER_TOKEN:?set it in .env}
      BOT_TOKEN: ${BOT_TOKEN:?set it in .env}
    depends_on:
      migrate: {condition: service_completed_successfully}

  # Workers and bots get only the authority's certificate, in a volume of its own.
  tls:
    <<: *once
    command: [sh, -ec, slotwise tls api backend --out /keys && cp /keys/ca.pem /trust]
    volumes: [keys:/keys, trust:/trust]

  api:
    <<: *slotwise
    command: [slotwise, serve, api, --listen, "0.0.0.0:7470", --web-listen, "0.0.0.0:7472"]
    environment: *server
    volumes: [keys:/keys:ro, trust:/trust:ro]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7472:7472"]
    depends_on: *set-up
    healthcheck:
      <<: *probe
      test: [CMD, slotwise, health, "localhost:7470"]

  backend:
    <<: *slotwise
    command: [slotwise, serve, backend, --listen, "0.0.0.0:7471", --advertise, "backend:7471"]
    environment: *server
    volumes: [keys:/keys:ro, trust:/trust:ro]
    depends_on: *set-up
    healthcheck:
      <<: *probe
      test: [CMD, slotwise, health, "localhost:7471"]

  worker:
    <<: *slotwise
    command: [slotwise, worker]
    deploy: {replicas: 2}
    environment:
      <<: *database
      SLOTWISE_SERVER: api:7470
      SLOTWISE_TOKEN: ${WORKER_TOKEN:?set it in .env}
      SLOTWISE_TLS_CA: /trust/ca.pem
      SLOTWISE_METRICS_LISTEN: localhost:7473
    volumes: [trust:/trust:ro]
    depends_on:
      api: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('localhost:7473'); c.request('GET', '/metrics'); c.getresponse()"]

  # It is root so that it can give each submitter an account, which cannot read its token.
  bot:
    <<: *slotwise
    command: [slotwise, bot, --name, bot, --work-dir, /scratch]
    user: root
    environment:
      SLOTWISE_SERVER: api:7470
      SLOTWISE_TOKEN: ${BOT_TOKEN:?set it in .env}
      SLOTWISE_TLS_CA: /trust/ca.pem
    volumes: [trust:/trust:ro, scratch:/scratch]
    # On this signal it puts its running tasks back in the queue.
    stop_signal: SIGINT
    stop_grace_period: 2m
    depends_on:
      api: {condition: service_healthy}
      backend: {condition: service_healthy}

volumes:
  database:
  keys:
  trust:
  scratch:
