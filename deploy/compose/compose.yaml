# shuntly in front of three memcached servers, with Prometheus and Grafana. Ports are published
# on loopback only, since nothing here asks for a password.
name: shuntly-demo

x-memcached: &memcached
  image: memcached:1.6-alpine
  command: ["-m", "64"]
  read_only: true

services:
  shuntly:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: ["--config", "/etc/shuntly/shuntly.toml"]
    # The folder is mounted, as a mounted file would not follow an editor's rename.
    volumes: ["./shuntly:/etc/shuntly:ro"]
    ports: ["127.0.0.1:11211:11211", "127.0.0.1:9150:9150"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 15s
    depends_on: [cache-a, cache-b, gutter]

  cache-a: *memcached
  cache-b: *memcached
  gutter: *memcached

  prometheus:
    image: prom/prometheus:v3.5.0
    command: ["--config.file=/demo/compose/prometheus.yml"]
    volumes:
      - ./prometheus.yml:/demo/compose/prometheus.yml:ro
      - ../prometheus:/demo/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/dashboard.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/datasource.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/dashboards.yml:ro
      - ../grafana:/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
