apiVersion: 1

providers:
  - name: streamflow
    folder: streamflow
    type: file
    options:
      path: $STREAMFLOW_DASHBOARDS  # Grafana fills this in from its environment
