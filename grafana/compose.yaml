# docker compose -f grafana/compose.yaml up -d, then open http://127.0.0.1:3000
#
# Both containers use the host's network. A container's own loopback is not the host's, so on a bridge Prometheus could
# reach the exporter only if that listened on a public address. This way everything stays on 127.0.0.1.
name: streamflow

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/streamflow/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=2GB
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus:/etc/streamflow:ro,z
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.3.1
    network_mode: host
    depends_on: [prometheus]
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      # Whoever can reach the port may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      STREAMFLOW_DASHBOARDS: /etc/streamflow/dashboards
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/streamflow/dashboards/pipeline.json
    volumes:
      - ./provisioning/datasources:/etc/grafana/provisioning/datasources:ro,z
      - ./provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro,z
      - ./dashboards:/etc/streamflow/dashboards:ro,z

volumes:
  prometheus:
