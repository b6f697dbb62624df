# promtool test rules grafana/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 10s

tests:
  - name: only a pipeline that keeps its consumer waiting is starved, and only one that gives nothing is stalled
    interval: 10s
    input_series:
      - {series: 'streamflow_consumer_wait_seconds_total{pipeline="slow"}', values: 0+5x30}
      - {series: 'streamflow_delivered_items_total{pipeline="slow"}', values: 0+20x30}
      - {series: 'streamflow_bottleneck_cause{pipeline="slow", cause="arrivals", next_step="."}', values: 0x30}
      - {series: 'streamflow_consumer_wait_seconds_total{pipeline="stuck"}', values: 0+10x30}
      - {series: 'streamflow_delivered_items_total{pipeline="stuck"}', values: 7x30}
      - {series: 'streamflow_bottleneck_cause{pipeline="stuck", cause="stuck", next_step="."}', values: 1x30}
      - {series: 'streamflow_consumer_wait_seconds_total{pipeline="fast"}', values: 0+0.5x30}
      - {series: 'streamflow_delivered_items_total{pipeline="fast"}', values: 0+20x30}
      - {series: 'streamflow_consumer_wait_seconds_total{pipeline="between epochs"}', values: 40x30}
      - {series: 'streamflow_delivered_items_total{pipeline="between epochs"}', values: 500x30}
      - {series: 'streamflow_consumer_wait_seconds_total{pipeline="cameras"}', values: 0+9x30}
      - {series: 'streamflow_delivered_items_total{pipeline="cameras"}', values: 0+150x30}
      - {series: 'streamflow_bottleneck_cause{pipeline="cameras", cause="arrivals", next_step="."}', values: 1x30}
      - {series: 'streamflow_consumer_wait_seconds_total{pipeline="no requests"}', values: 0+10x30}
      - {series: 'streamflow_delivered_items_total{pipeline="no requests"}', values: 3x30}
      - {series: 'streamflow_bottleneck_cause{pipeline="no requests", cause="arrivals", next_step="."}', values: 1x30}
    alert_rule_test:
      - {eval_time: 1m, alertname: StreamflowConsumerStarved, exp_alerts: []}
      - {eval_time: 1m, alertname: StreamflowPipelineStalled, exp_alerts: []}
      - eval_time: 4m
        alertname: StreamflowConsumerStarved
        exp_alerts:
          - exp_labels: {pipeline: slow, severity: warning}
            exp_annotations: {summary: The consumer of slow waits 50% of the time.}
      - eval_time: 4m
        alertname: StreamflowPipelineStalled
        exp_alerts:
          - exp_labels: {pipeline: stuck, severity: critical}
            exp_annotations: {summary: The consumer of stuck has waited more than a minute for one item.}

  - name: new errors and skips fire, and old ones do not
    interval: 1m
    input_series:
      - {series: 'streamflow_stage_errors_total{pipeline="train", stage="decode"}', values: 0x12}
      - {series: 'streamflow_stage_skips_total{pipeline="train", stage="decode"}', values: 0 0 0 2x9}
      - {series: 'streamflow_stage_errors_total{pipeline="train", stage="map"}', values: 5x8 6 7 8 9}
      - {series: 'streamflow_stage_skips_total{pipeline="train", stage="map"}', values: 0x12}
    alert_rule_test:
      - {eval_time: 2m, alertname: StreamflowErrorsRising, exp_alerts: []}
      - eval_time: 4m
        alertname: StreamflowErrorsRising
        exp_alerts:
          - exp_labels: {pipeline: train, stage: decode, severity: warning}
            exp_annotations: {summary: Stage decode of train has failed on items in the last five minutes.}
      - eval_time: 11m
        alertname: StreamflowErrorsRising
        exp_alerts:
          - exp_labels: {pipeline: train, stage: map, severity: warning}
            exp_annotations: {summary: Stage map of train has failed on items in the last five minutes.}

  - name: a camera that stays down fires, and one that reconnects or was stopped does not
    interval: 10s
    input_series:
      - {series: 'streamflow_running{pipeline="site"}', values: 1x12}
      - {series: 'streamflow_source_up{pipeline="site", source="door"}', values: 1 0x11}
      - {series: 'streamflow_source_up{pipeline="site", source="yard"}', values: 1 0 0 1x6 0 0 0}
      - {series: 'streamflow_running{pipeline="stopped"}', values: 0x12}
      - {series: 'streamflow_source_up{pipeline="stopped", source="door"}', values: 0x12}
    alert_rule_test:
      - eval_time: 2m
        alertname: StreamflowCameraDown
        exp_alerts:
          - exp_labels: {pipeline: site, source: door, severity: warning}
            exp_annotations: {summary: Camera door of site has been down for a minute.}
