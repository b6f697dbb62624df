groups:
  - name: streamflow
    rules:
      # A pipeline that keeps up with its cameras or requests waits by design, so the first two rules leave it out.
      - alert: StreamflowConsumerStarved
        expr: |
          rate(streamflow_consumer_wait_seconds_total[1m]) > 0.25
          and rate(streamflow_delivered_items_total[1m]) > 0
          unless ignoring (cause, next_step) avg_over_time(streamflow_bottleneck_cause{cause="arrivals"}[1m]) > 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The consumer of {{ $labels.pipeline }} waits {{ $value | humanizePercentage }} of the time.

      - alert: StreamflowPipelineStalled
        expr: |
          rate(streamflow_consumer_wait_seconds_total[1m]) > 0.9
          and rate(streamflow_delivered_items_total[1m]) == 0
          unless ignoring (cause, next_step) avg_over_time(streamflow_bottleneck_cause{cause="arrivals"}[1m]) > 0.5
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The consumer of {{ $labels.pipeline }} has waited more than a minute for one item.

      - alert: StreamflowErrorsRising
        expr: increase(streamflow_stage_errors_total[5m]) + increase(streamflow_stage_skips_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Stage {{ $labels.stage }} of {{ $labels.pipeline }} has failed on items in the last five minutes.

      - alert: StreamflowCameraDown
        expr: streamflow_source_up == 0 and ignoring (source) streamflow_running == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Camera {{ $labels.source }} of {{ $labels.pipeline }} has been down for a minute.
