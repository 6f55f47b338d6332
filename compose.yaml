# The ports on the host can be set in a file named .env: see docs/deployment.md.
name: hana-jscc

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-application: &application
  <<: *hardened
  build:
    context: .
    dockerfile: docker/Dockerfile
  # constriction has no build for Linux on Arm, so on Apple Silicon the image is emulated.
  platform: linux/amd64
  init: true
  read_only: true
  tmpfs: [/tmp]

x-service: &service
  <<: *application
  environment:
    HANA_HOST: 0.0.0.0
    HANA_PORT: "50051"
    HANA_METRICS_PORT: "9464"
    # The Compose network is private, and ports are published only on loopback.
    HANA_TRUSTED_NETWORK: "1"
    HANA_CHANNEL: channel:50051
    HANA_RECEIVER: receiver:50051
    HANA_PRECISION: ${HANA_PRECISION:-auto}
  healthcheck:
    # A service listens only after its warm-up, and sends HTTP/2 settings unless it is frozen.
    test: [CMD, bash, -c, "read -r -N 1 -t 5 < /dev/tcp/127.0.0.1/$$HANA_PORT"]
    interval: 5s
    timeout: 8s
    start_period: 180s

services:
  transmitter:
    <<: *service
    command: [hana-server, transmitter]
    ports: ["127.0.0.1:${HANA_TRANSMITTER_PORT:-50051}:50051"]
    depends_on:
      channel: {condition: service_healthy}
      receiver: {condition: service_healthy}

  channel:
    <<: *service
    command: [hana-channel]
    ports: ["127.0.0.1:${HANA_CHANNEL_PORT:-50052}:50051"]

  receiver:
    <<: *service
    command: [hana-server, receiver]

  web:
    <<: *application
    command: [hana-client, web, --host, 0.0.0.0, --trusted-network]
    environment:
      HANA_SERVER: transmitter:50051
    ports: ["127.0.0.1:${HANA_WEB_PORT:-8080}:8080"]
    depends_on:
      transmitter: {condition: service_healthy}
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/8080"]
      interval: 10s
      start_period: 60s

  # docker compose run --rm --no-deps client send image.png --snr 5
  client:
    <<: *application
    profiles: [client]
    restart: "no"
    # The entry point starts as root only to switch to the owner of the mounted directory.
    entrypoint: [as-directory-owner, /images, hana-client]
    command: [--help]
    user: root
    cap_add: [SETUID, SETGID]
    environment:
      HANA_SERVER: transmitter:50051
    volumes:
      - {type: bind, source: "${PWD:-.}", target: /images}
    depends_on:
      transmitter: {condition: service_healthy}
    healthcheck: {disable: true}

  prometheus:
    <<: *hardened
    build: {context: docker/prometheus}
    ports: ["127.0.0.1:${HANA_PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]
      interval: 10s

  grafana:
    <<: *hardened
    build: {context: docker/grafana}
    ports: ["127.0.0.1:${HANA_GRAFANA_PORT:-3000}:3000"]
    environment:
      # Anonymous users have read-only access. There is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/hana.json
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 10s

volumes:
  prometheus:
