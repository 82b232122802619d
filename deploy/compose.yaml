# A work pool, PostgreSQL and a Dask device. README.md says how to make the .env file with the two passwords.
name: tilewright

x-tilewright: &tilewright
  image: tilewright
  build: {context: .., dockerfile: deploy/Containerfile}
  init: true
  restart: unless-stopped
  volumes: [keys:/etc/tilewright]

x-client: &client
  PREFECT_API_URL: http://server:4200/api
  PREFECT_API_AUTH_STRING: admin:${UI_PASSWORD:?see README.md}

services:
  database:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?see README.md}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck: {test: pg_isready --host 127.0.0.1 --username prefect, interval: 5s}

  server:
    <<: *tilewright
    command: prefect server start --host 0.0.0.0 --port 4200
    ports: ["127.0.0.1:4200:4200"]
    volumes: []
    depends_on: {database: {condition: service_healthy}}
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${DATABASE_PASSWORD}@database:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${UI_PASSWORD}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: ""
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /var/lib/tilewright/ui
      PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED: events,flow_runs

  certificate:
    <<: *tilewright
    restart: "no"
    command: >
      sh -c 'test -f /etc/tilewright/dask.pem || { umask 077; openssl req -x509 -newkey rsa:3072 -nodes -days 3650
      -subj /CN=tilewright -keyout /etc/tilewright/dask.pem -out /etc/tilewright/dask.pem; }'

  scheduler:
    <<: *tilewright
    command: >
      dask scheduler --host 0.0.0.0 --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0
      --tls-ca-file /etc/tilewright/dask.pem --tls-cert /etc/tilewright/dask.pem
    # ports: ["8786:8786"]  # for devices on other machines
    depends_on: {certificate: {condition: service_completed_successfully}}
    environment:
      DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES: "[]"

  device:
    <<: *tilewright
    command: >
      tilewright worker tls://scheduler:8786 --key local --wait 300
      --tls-ca-file /etc/tilewright/dask.pem --tls-cert /etc/tilewright/dask.pem
    volumes: [keys:/etc/tilewright, locks:/run/tilewright]
    depends_on: [scheduler]
    environment:
      TILEWRIGHT_TIMING_LOCK: /run/tilewright/timing

  tuner:
    <<: *tilewright
    command: prefect worker start --pool tilewright --type process
    hostname: tuner
    stop_grace_period: 2m
    volumes:
      - keys:/etc/tilewright
      - locks:/run/tilewright
      - results:/var/lib/tilewright
      - ./suite.toml:/var/lib/tilewright/suite.toml:ro
      - ./shapes.csv:/var/lib/tilewright/shapes.csv:ro
    depends_on: [server, device]
    environment:
      <<: *client
      TILEWRIGHT_SCHEDULER: tls://scheduler:8786
      TILEWRIGHT_TIMING_LOCK: /run/tilewright/timing
      DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /etc/tilewright/dask.pem
      DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /etc/tilewright/dask.pem

  deploy:
    <<: *tilewright
    restart: on-failure  # until the tuner has made the pool
    command: prefect --no-prompt deploy --prefect-file /opt/tilewright/prefect.yaml --all
    volumes: []
    depends_on: [tuner]
    environment: *client

volumes: {database: {}, keys: {}, locks: {}, results: {}}
