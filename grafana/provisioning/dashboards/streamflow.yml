apiVersion: 1

providers:
  - name: streamflow
    folder: streamflow
    type: file
    options:
      path: /etc/streamflow/dashboards
