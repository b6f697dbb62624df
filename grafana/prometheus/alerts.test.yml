# promtool test rules grafana/prometheus/alerts.test.yml
# These hold the rules to their true durations. tests/monitor/test_faults.py feeds them the metrics of real faults.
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
      - {series: 'streamflow_info{pipeline="cameras", kind="live"}', values: 1x30}
      - {series: 'streamflow_info{pipeline="no requests", kind="serve"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 1m, alertname: StreamflowConsumerStarved, exp_alerts: []}
      - {eval_time: 1m, alertname: StreamflowPipelineStalled, exp_alerts: []}
      - eval_time: 4m
        alertname: StreamflowConsumerStarved
        exp_alerts:
          - exp_labels: {pipeline: slow, severity: warning}
            exp_annotations:
              summary: The consumer of slow waits 50% of the time.
              action: Follow the advice on its live page.
      - eval_time: 4m
        alertname: StreamflowPipelineStalled
        exp_alerts:
          - exp_labels: {pipeline: stuck, severity: critical}
            exp_annotations:
              summary: The consumer of stuck has waited more than a minute for one item.
              action: The dashboard's "Bottleneck" names the stage. `py-spy dump --pid PID` shows what it waits for.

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
          - exp_labels: {pipeline: train, stage: decode, severity: info}
            exp_annotations:
              summary: Stage decode of train has failed on items in the last five minutes.
              action: A few need no one at night. The log names them, and `streamflow probe` finds broken files.
      - eval_time: 11m
        alertname: StreamflowErrorsRising
        exp_alerts:
          - exp_labels: {pipeline: train, stage: map, severity: info}
            exp_annotations:
              summary: Stage map of train has failed on items in the last five minutes.
              action: A few need no one at night. The log names them, and `streamflow probe` finds broken files.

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
            exp_annotations:
              summary: Camera door of site has been down for a minute.
              action: The log and status() give the cause. Check the camera's power, network, address and password.

  - name: a crash fires at once and outlasts its process, a kill fires within a minute, and a proper end never
    interval: 15s
    input_series:
      - {series: 'streamflow_crash_age_seconds{pipeline="crashed", error="E"}', values: _x4 3 stale}
      - {series: 'up{instance="killed"}', values: 1x3 0x60}
      - {series: 'streamflow_process_finished{instance="killed"}', values: 0x3 stale}
      - {series: 'up{instance="finished"}', values: 1x3 0x60}
      - {series: 'streamflow_process_finished{instance="finished"}', values: 0 0 0 1 stale}
      - {series: 'up{instance="unused port"}', values: 0x64}
      - {series: 'up{instance="blink"}', values: 1 1 0 1x60}
      - {series: 'streamflow_process_finished{instance="blink"}', values: 0 0 stale 0x60}
      - {series: 'streamflow_process_start_time_seconds{instance="restarted"}', values: 5x3 60x60}
      - {series: 'up{instance="restarted"}', values: 1x64}
      - {series: 'streamflow_process_finished{instance="restarted"}', values: 0x64}
      - {series: 'streamflow_process_start_time_seconds{instance="next job"}', values: 5x3 60x60}
      - {series: 'up{instance="next job"}', values: 1x64}
      - {series: 'streamflow_process_finished{instance="next job"}', values: 0 0 0 1 0x60}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, pipeline) (ALERTS{alertstate="firing"})
        eval_time: 50s
        exp_samples: []
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="StreamflowPipelineCrashed", pipeline="crashed"}', value: 1}
          - {labels: '{alertname="StreamflowProcessRestarted", instance="restarted"}', value: 1}
      - expr: *firing
        eval_time: 1m30s
        exp_samples:
          - {labels: '{alertname="StreamflowPipelineCrashed", pipeline="crashed"}', value: 1}
          - {labels: '{alertname="StreamflowProcessRestarted", instance="restarted"}', value: 1}
          - {labels: '{alertname="StreamflowProcessDied", instance="killed"}', value: 1}
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="StreamflowProcessDied", instance="killed"}', value: 1}

  - name: a live consumer is hung after a minute and a half, and a training loop after ten minutes
    interval: 15s
    input_series:
      - {series: 'streamflow_info{pipeline="live", kind="live"}', values: 1x48}
      - {series: 'streamflow_consumer_step_seconds{pipeline="live"}', values: 0+15x48}
      - {series: 'streamflow_info{pipeline="train", kind="loader"}', values: 1x48}
      - {series: 'streamflow_consumer_step_seconds{pipeline="train"}', values: 0+15x48}
      - {series: 'streamflow_stage_queue_depth{pipeline="train", stage="batch"}', values: 2x48}
      - {series: 'streamflow_delivered_items_total{pipeline="train"}', values: 9x48}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="StreamflowConsumerHung", pipeline="live"}', value: 1}
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="StreamflowConsumerHung", pipeline="live"}', value: 1}
          - {labels: '{alertname="StreamflowConsumerHung", pipeline="train"}', value: 1}

  - name: losses that last fire, and a burst does not
    interval: 15s
    input_series:
      - {series: 'streamflow_source_drops_total{pipeline="lasting", source="a"}', values: 0+300x21}
      - {series: 'streamflow_source_offered_frames_total{pipeline="lasting", source="a"}', values: 0+375x21}
      - {series: 'streamflow_source_delivered_frames_total{pipeline="lasting", source="a"}', values: 0+75x21}
      - {series: 'streamflow_source_lag_seconds{pipeline="lasting", source="a"}', values: 30x21}
      - {series: 'streamflow_stage_unwritten_frames_total{pipeline="lasting", stage="write"}', values: 0+300x21}
      - {series: 'streamflow_info{pipeline="lasting server", kind="serve"}', values: 1x21}
      - {series: 'streamflow_stage_drops_total{pipeline="lasting server", stage="requests"}', values: 0+9x21}
      - {series: 'streamflow_source_drops_total{pipeline="burst", source="a"}', values: 0 300x20}
      - {series: 'streamflow_source_offered_frames_total{pipeline="burst", source="a"}', values: 0+375x21}
      - {series: 'streamflow_source_delivered_frames_total{pipeline="burst", source="a"}', values: 0+75x21}
      - {series: 'streamflow_source_lag_seconds{pipeline="burst", source="a"}', values: 0 30 0x19}
      - {series: 'streamflow_stage_unwritten_frames_total{pipeline="burst", stage="write"}', values: 0 300x20}
      - {series: 'streamflow_info{pipeline="burst server", kind="serve"}', values: 1x21}
      - {series: 'streamflow_stage_drops_total{pipeline="burst server", stage="requests"}', values: 0 9x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples: []
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="StreamflowFramesDropped", pipeline="lasting"}', value: 1}
          - {labels: '{alertname="StreamflowLagging", pipeline="lasting"}', value: 1}
          - {labels: '{alertname="StreamflowWriteFailing", pipeline="lasting"}', value: 1}
          - {labels: '{alertname="StreamflowRequestsRefused", pipeline="lasting server"}', value: 1}

  - name: a few skips are only worth knowing of
    interval: 15s
    input_series:
      - {series: 'streamflow_stage_skips_total{pipeline="few", stage="map"}', values: 0+1x12}
      - {series: 'streamflow_stage_errors_total{pipeline="few", stage="map"}', values: 0x12}
      - {series: 'streamflow_stage_items_total{pipeline="few", stage="map"}', values: 0+100x12}
      - {series: 'streamflow_stage_skips_total{pipeline="many", stage="map"}', values: 0+50x12}
      - {series: 'streamflow_stage_errors_total{pipeline="many", stage="map"}', values: 0x12}
      - {series: 'streamflow_stage_items_total{pipeline="many", stage="map"}', values: 0+100x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="StreamflowErrorsRising", pipeline="few"}', value: 1}
          - {labels: '{alertname="StreamflowErrorsRising", pipeline="many"}', value: 1}
          - {labels: '{alertname="StreamflowManyItemsFailing", pipeline="many"}', value: 1}

  - name: a crash stays up while a service is down, and not once it runs again
    interval: 1m
    input_series:
      - {series: up, values: 1x20}
      - {series: 'streamflow_crash_age_seconds{pipeline="down", error="E"}', values: 1+60x20}
      - {series: 'streamflow_info{pipeline="down", kind="live"}', values: 1x20}
      - {series: 'streamflow_running{pipeline="down"}', values: 0 0x19}
      - {series: 'streamflow_crash_age_seconds{pipeline="back", error="E"}', values: 1+60x20}
      - {series: 'streamflow_info{pipeline="back", kind="live"}', values: 1x20}
      - {series: 'streamflow_running{pipeline="back"}', values: 0 1x19}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="StreamflowPipelineCrashed", pipeline="down"}', value: 1}

  - name: a busy process is not dead, and one that answers nothing at all is missed after five minutes
    interval: 15s
    input_series:
      - {series: 'streamflow_process_finished{job="a", instance="busy"}', values: 0 stale}
      - {series: 'up{job="a", instance="busy"}', values: 1 0x40}
      - {series: 'scrape_duration_seconds{job="a", instance="busy"}', values: 0 5x40}
      - {series: 'up{job="patient", instance="busy"}', values: 1x41}
      - {series: 'streamflow_process_finished{job="a", instance="hung"}', values: 0 stale}
      - {series: 'up{job="a", instance="hung"}', values: 1 0x40}
      - {series: 'scrape_duration_seconds{job="a", instance="hung"}', values: 0 5x40}
      - {series: 'up{job="patient", instance="hung"}', values: 1 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="StreamflowProcessNotAnswering", instance="hung"}', value: 1}

  - name: a camera that flaps, freezes, slows down or is stuck fires, and one that blinks or halves its rate does not
    interval: 1m
    input_series:
      - {series: 'streamflow_running{pipeline="site"}', values: 1x10}
      - {series: 'streamflow_source_reconnections_total{pipeline="site", source="flaps"}', values: 0+1x10}
      - {series: 'streamflow_source_reconnections_total{pipeline="site", source="blinked"}', values: 0 0 1x8}
      - {series: 'streamflow_source_up{pipeline="site", source="frozen"}', values: 1x10}
      - {series: 'streamflow_source_still_seconds{pipeline="site", source="frozen"}', values: 0+60x10}
      - {series: 'streamflow_source_up{pipeline="site", source="tenth"}', values: 1x10}
      - {series: 'streamflow_source_fps{pipeline="site", source="tenth"}', values: 25 2.5x9}
      - {series: 'streamflow_source_usual_fps{pipeline="site", source="tenth"}', values: 25x10}
      - {series: 'streamflow_source_up{pipeline="site", source="night"}', values: 1x10}
      - {series: 'streamflow_source_still_seconds{pipeline="site", source="night"}', values: 8x10}
      - {series: 'streamflow_source_fps{pipeline="site", source="night"}', values: 25 12.5x9}
      - {series: 'streamflow_source_usual_fps{pipeline="site", source="night"}', values: 25x10}
      - {series: 'streamflow_source_stuck{pipeline="site", source="stuck"}', values: 0 1x9}
      - {series: 'streamflow_source_failed_saves_total{pipeline="site", source="unsaved"}', values: 0 0 1x8}
      - {series: 'streamflow_source_lost_frames_total{pipeline="site", source="unrecorded"}', values: 0 0 9x8}
      - {series: 'streamflow_stage_timeouts_total{pipeline="site", stage="stateful"}', values: 0 0 1x8}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: count by (alertname, source) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="StreamflowCameraFlapping", source="flaps"}', value: 1}
          - {labels: '{alertname="StreamflowCameraFrozen", source="frozen"}', value: 1}
          - {labels: '{alertname="StreamflowCameraSlow", source="tenth"}', value: 1}
          - {labels: '{alertname="StreamflowCameraStuck", source="stuck"}', value: 1}
          - {labels: '{alertname="StreamflowClipsNotSaved", source="unsaved"}', value: 1}
          - {labels: '{alertname="StreamflowRecordingFailing", source="unrecorded"}', value: 1}
          - {labels: '{alertname="StreamflowCallsTimingOut"}', value: 1}

  - name: the slow rank is named, and none where all wait alike
    interval: 15s
    input_series:
      - {series: 'streamflow_info{instance="a", rank="0", pipeline="train", kind="loader"}', values: 1x20}
      - {series: 'streamflow_info{instance="b", rank="1", pipeline="train", kind="loader"}', values: 1x20}
      - {series: 'streamflow_running{instance="a", rank="0", pipeline="train"}', values: 1x20}
      - {series: 'streamflow_running{instance="b", rank="1", pipeline="train"}', values: 1x20}
      - {series: 'streamflow_consumer_wait_seconds_total{instance="a", rank="0", pipeline="train"}', values: 0+0x20}
      - {series: 'streamflow_consumer_wait_seconds_total{instance="b", rank="1", pipeline="train"}', values: 0+6x20}
      - {series: 'streamflow_info{instance="a", rank="0", pipeline="alike", kind="loader"}', values: 1x20}
      - {series: 'streamflow_info{instance="b", rank="1", pipeline="alike", kind="loader"}', values: 1x20}
      - {series: 'streamflow_running{instance="a", rank="0", pipeline="alike"}', values: 1x20}
      - {series: 'streamflow_running{instance="b", rank="1", pipeline="alike"}', values: 1x20}
      - {series: 'streamflow_consumer_wait_seconds_total{instance="a", rank="0", pipeline="alike"}', values: 0+5x20}
      - {series: 'streamflow_consumer_wait_seconds_total{instance="b", rank="1", pipeline="alike"}', values: 0+6x20}
    promql_expr_test:
      - expr: count by (alertname, pipeline, rank) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="StreamflowRankSlow", pipeline="train", rank="1"}', value: 1}

  - name: a blocked loop and requests that time out fire if they last
    interval: 15s
    input_series:
      - {series: 'streamflow_running{pipeline="blocked"}', values: 1x20}
      - {series: 'streamflow_bottleneck_cause{pipeline="blocked", cause="loop_blocked"}', values: 1x20}
      - {series: 'streamflow_running{pipeline="once"}', values: 1x20}
      - {series: 'streamflow_bottleneck_cause{pipeline="once", cause="loop_blocked"}', values: 1 1 0x18}
      - {series: 'streamflow_info{pipeline="late", kind="serve"}', values: 1x20}
      - {series: 'streamflow_stage_items_total{pipeline="late", stage="requests"}', values: 0+100x20}
      - {series: 'streamflow_stage_timeouts_total{pipeline="late", stage="requests"}', values: 0+30x20}
      - {series: 'streamflow_stage_cancelled_total{pipeline="late", stage="requests"}', values: 0x20}
      - {series: 'streamflow_info{pipeline="seldom", kind="serve"}', values: 1x20}
      - {series: 'streamflow_stage_items_total{pipeline="seldom", stage="requests"}', values: 0+100x20}
      - {series: 'streamflow_stage_timeouts_total{pipeline="seldom", stage="requests"}', values: 0+1x20}
      - {series: 'streamflow_stage_cancelled_total{pipeline="seldom", stage="requests"}', values: 0+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="StreamflowEventLoopBlocked", pipeline="blocked"}', value: 1}
          - {labels: '{alertname="StreamflowRequestsTimingOut", pipeline="late"}', value: 1}
