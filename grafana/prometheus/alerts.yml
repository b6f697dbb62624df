# docs/monitoring.md explains these. A number that is marked "seconds" is a duration, like those in brackets.
groups:
  - name: streamflow
    rules:
      # The window keeps the alert up after the process has gone, or has been started again. A service that stays
      # down after its crash keeps it up for good.
      - alert: StreamflowPipelineCrashed
        expr: |
          min_over_time(streamflow_crash_age_seconds[10m]) < 120 # seconds
          or streamflow_crash_age_seconds
          and on (job, instance, pipeline) streamflow_running == 0
          and on (job, instance, pipeline) streamflow_info{kind=~"live|serve"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} on {{ $labels.instance }} has ended with {{ $labels.error }}."
          action: The traceback in its log names the stage and the item. To go on past bad items, pass on_error="skip".

      # Not `up == 0`, which also holds for a job that has finished and for a port that no rank uses. An app with its own
      # /metrics can't say that it has finished, so it is missed only if it was reading cameras or serving requests.
      - alert: StreamflowProcessDied
        expr: |
          (
            last_over_time(streamflow_process_finished[1h]) == 0
            or max without (pipeline) (
              last_over_time(streamflow_running[1h]) == 1
              and on (job, instance, pipeline) last_over_time(streamflow_info{kind=~"live|serve"}[1h])
            ) unless on (job, instance) last_over_time(streamflow_process_finished[1h])
          ) unless on (job, instance) up == 1
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The process on {{ $labels.instance }} has stopped answering, and had not finished.
          action: Read the end of its log, and dmesg for a kill for lack of memory. If it still runs, check the network.

      # Each start that follows a proper end also takes `finished` from 1 back to 0.
      - alert: StreamflowProcessRestarted
        expr: changes(streamflow_process_start_time_seconds[15m]) > resets(streamflow_process_finished[15m])
        labels:
          severity: warning
        annotations:
          summary: The process on {{ $labels.instance }} has died and been started again.
          action: Read the end of the earlier process's log, and dmesg for a kill for lack of memory.

      # A training loop may hold a batch while it validates or saves, so it gets longer. It is not hung while another
      # of its loaders delivers, nor after the epoch's last batch, when the queues are empty.
      - alert: StreamflowConsumerHung
        expr: |
          streamflow_consumer_step_seconds > 60 # seconds
          and on (job, instance, pipeline) streamflow_info{kind="live"}
          or
          streamflow_consumer_step_seconds > 600 # seconds
          and on (job, instance, pipeline) streamflow_stage_queue_depth > 0
          unless on (job, instance) (
            changes(streamflow_delivered_items_total[10m]) > 0
            and on (job, instance, pipeline) streamflow_info{kind=~"loader|job"}
          )
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The loop that reads {{ $labels.pipeline }} has not asked for an item in {{ $value | humanizeDuration }}.
          action: The loop's own code is stuck, not the pipeline. `py-spy dump --pid PID` shows where.

      # Silence is no fault where no frames or requests come in, so there a stage must be stuck as well.
      - alert: StreamflowPipelineStalled
        expr: |
          rate(streamflow_consumer_wait_seconds_total[1m]) > 0.9
          and rate(streamflow_delivered_items_total[1m]) == 0
          unless on (job, instance, pipeline) (
            streamflow_info{kind=~"live|serve"}
            unless on (job, instance, pipeline) streamflow_bottleneck_cause{cause="stuck"} == 1
          )
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The consumer of {{ $labels.pipeline }} has waited more than a minute for one item.
          action: The dashboard's "Bottleneck" names the stage. `py-spy dump --pid PID` shows what it waits for.

      - alert: StreamflowConsumerStarved
        expr: |
          rate(streamflow_consumer_wait_seconds_total[1m]) > 0.25
          and rate(streamflow_delivered_items_total[1m]) > 0
          unless on (job, instance, pipeline) streamflow_info{kind!="loader"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The consumer of {{ $labels.pipeline }} waits {{ $value | humanizePercentage }} of the time.
          action: Follow the dashboard's "Next step", or the last line of /stats.

      # What fps= leaves out is never offered. A pipeline that takes nothing at all is hung or stalled instead.
      - alert: StreamflowFramesDropped
        expr: |
          sum without (source) (rate(streamflow_source_drops_total[1m]))
          / sum without (source) (rate(streamflow_source_offered_frames_total[1m])) > 0.25
          unless streamflow_consumer_step_seconds > 60 # seconds
          unless on (job, instance, pipeline) streamflow_bottleneck_cause{cause="stuck"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} drops {{ $value | humanizePercentage }} of its cameras' frames."
          action: Follow the live dashboard's "Next step". If this rate is enough, ask for it with fps=.

      # A camera that delivers no more keeps its last lag, and has another alert.
      - alert: StreamflowLagging
        expr: |
          max without (source) (
            streamflow_source_lag_seconds and rate(streamflow_source_delivered_frames_total[1m]) > 0
          ) > 10 # seconds
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind its cameras."
          action: Follow the live dashboard's "Next step", lower fps=, or use when_full="latest". If it keeps up, check the camera's clock.

      - alert: StreamflowCameraDown
        expr: streamflow_source_up == 0 and ignoring (source) streamflow_running == 1 unless streamflow_source_ended == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Camera {{ $labels.source }} of {{ $labels.pipeline }} has been down for a minute.
          action: The log and status() give the cause. Check the camera's power, network, address and password.

      - alert: StreamflowWriteFailing
        expr: rate(streamflow_stage_unwritten_frames_total[1m]) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Stage {{ $labels.stage }} of {{ $labels.pipeline }} can't reach its target, and is losing frames.
          action: The log gives the cause. Check the server that it writes to; it connects again by itself.

      - alert: StreamflowRequestsRefused
        expr: |
          sum without (stage) (rate(streamflow_stage_drops_total[1m])) > 0
          and on (job, instance, pipeline) streamflow_info{kind="serve"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} is full, and refuses {{ $value | humanize }} requests a second."
          action: Follow the dashboard's "Next step", or add instances. Raise max_pending only for short bursts.

      - alert: StreamflowManyItemsFailing
        expr: |
          (rate(streamflow_stage_skips_total[1m]) + rate(streamflow_stage_errors_total[1m]))
          / (
            rate(streamflow_stage_skips_total[1m]) + rate(streamflow_stage_errors_total[1m])
            + rate(streamflow_stage_items_total[1m])
          ) > 0.1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Stage {{ $labels.stage }} of {{ $labels.pipeline }} fails on {{ $value | humanizePercentage }} of its items.
          action: The log has the errors. So many are seldom bad input, so check the stage's code and what it depends on.

      - alert: StreamflowErrorsRising
        expr: increase(streamflow_stage_errors_total[5m]) + increase(streamflow_stage_skips_total[5m]) > 0
        labels:
          severity: info
        annotations:
          summary: Stage {{ $labels.stage }} of {{ $labels.pipeline }} has failed on items in the last five minutes.
          action: A few need no one at night. The log names them, and `streamflow probe` finds broken files.
