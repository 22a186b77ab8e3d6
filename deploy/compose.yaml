# PostgreSQL, the API and two workers. Settings and secrets come from .env beside this file: see docs/deployment.md.
name: tightrein

x-tightrein: &tightrein
  build: ..
  init: true
  restart: unless-stopped
  stop_grace_period: 120s # above the drain (20 s) and a write's timeout (60 s) together
  env_file: .env
  environment:
    TIGHTREIN_DB: postgresql://tightrein@postgres/tightrein
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in deploy/.env}
    TIGHTREIN_TOKEN: ${TIGHTREIN_TOKEN:?Set it in deploy/.env}
  volumes:
    - ${APP_FOLDER:?Set it in deploy/.env, to the folder of your agents}:/app:ro
  depends_on:
    postgres:
      condition: service_healthy

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: tightrein
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in deploy/.env}
    volumes:
      - journal:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tightrein]
      interval: 2s
      retries: 30

  api:
    <<: *tightrein
    command: [serve, "${APP_TARGET:-app.py}", --slots, "0"]
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *tightrein
    command: [worker, "${APP_TARGET:-app.py}", --slots, "50", --drain, "20"]
    healthcheck:
      disable: true # it has no port
    deploy:
      replicas: 2

volumes:
  journal:
