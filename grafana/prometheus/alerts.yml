# Add this file to `rule_files`, and scrape at least every 30 s. alerts.test.yml holds each rule to its durations.
groups:
  - name: streamflow
    rules:
      # The window keeps the alert up after the process has gone, or has been started again. A service that stays
      # down after its crash keeps it up for good.
      - alert: StreamflowPipelineCrashed
        expr: |
          min_over_time(streamflow_crash_age_seconds[10m]) < 120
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
      # A dead process's port refuses at once. A scrape that waits has met one that is busy or hangs, or a dead machine.
      - alert: StreamflowProcessDied
        expr: |
          (
            last_over_time(streamflow_process_finished[1h]) == 0
            or max without (pipeline) (
              last_over_time(streamflow_running[1h]) == 1
              and on (job, instance, pipeline) last_over_time(streamflow_info{kind=~"live|serve"}[1h])
            ) unless on (job, instance) last_over_time(streamflow_process_finished[1h])
          ) unless on (job, instance) (up == 1 or scrape_duration_seconds > 0.9)
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The process on {{ $labels.instance }} has gone, and had not finished.
          action: Read the end of its log, and dmesg for a kill for lack of memory.

      - alert: StreamflowProcessNotAnswering
        expr: |
          (
            last_over_time(streamflow_process_finished[1h]) == 0
            or max without (pipeline, rank) (last_over_time(streamflow_running[1h]) == 1)
            unless on (job, instance) last_over_time(streamflow_process_finished[1h])
          ) and on (job, instance) scrape_duration_seconds > 0.9 unless on (instance) up == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The process on {{ $labels.instance }} has answered no scrape for five minutes.
          action: Check that its machine is up and can be reached. If so, `py-spy dump --pid PID` shows where it hangs.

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
          streamflow_consumer_step_seconds > 60
          and on (job, instance, pipeline) streamflow_info{kind="live"}
          or
          streamflow_consumer_step_seconds > 600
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
          action: Follow the advice on its live page.

      # Ranks in step all have one rate. The others wait inside their own step, so only the slow one waits for data.
      - alert: StreamflowRankSlow
        expr: |
          (
            rate(streamflow_consumer_wait_seconds_total{rank!=""}[1m])
            and on (job, instance, pipeline) streamflow_info{kind="loader"}
          ) > on (job, pipeline) group_left 0.2 + min by (job, pipeline) (
            rate(streamflow_consumer_wait_seconds_total{rank!=""}[1m]) and streamflow_running == 1
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.pipeline }} holds up the others, waiting for data {{ $value | humanizePercentage }} of the time.
          action: Follow the advice on that rank's live page, and compare its machine and its files with the others'.

      - alert: StreamflowEventLoopBlocked
        expr: max without (cause, next_step) (avg_over_time(streamflow_bottleneck_cause{cause="loop_blocked"}[1m])) > 0.5 and streamflow_running == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Other code blocks the event loop that {{ $labels.pipeline }} runs on.
          action: Move the blocking call into asyncio.to_thread(). PYTHONASYNCIODEBUG=1 logs which task it is in.

      # What fps= leaves out is never offered. A pipeline that takes nothing at all is hung or stalled instead.
      - alert: StreamflowFramesDropped
        expr: |
          sum without (source) (rate(streamflow_source_drops_total[1m]))
          / sum without (source) (rate(streamflow_source_offered_frames_total[1m])) > 0.25
          unless streamflow_consumer_step_seconds > 60
          unless on (job, instance, pipeline) streamflow_bottleneck_cause{cause=~"stuck|loop_blocked"} == 1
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
          ) > 10
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.pipeline }} is {{ $value | humanizeDuration }} behind its cameras."
          action: Follow the live dashboard's "Next step", lower fps=, or use when_full="latest". If it keeps up, check the camera's clock.

      - alert: StreamflowCameraDown
        expr: |
          (streamflow_source_up == 0 and ignoring (source) streamflow_running == 1 or streamflow_source_up < streamflow_source_recording)
          unless streamflow_source_ended == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Camera {{ $labels.source }} of {{ $labels.pipeline }} has been down for a minute.
          action: The log and status() give the cause. Check the camera's power, network, address and password.

      - alert: StreamflowCameraFlapping
        expr: increase(streamflow_source_reconnections_total[10m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: Camera {{ $labels.source }} of {{ $labels.pipeline }} keeps losing its connection.
          action: The log gives the causes. Check the camera's power and network, and how many viewers it allows.

      - alert: StreamflowCameraFrozen
        expr: streamflow_source_still_seconds > 30 and streamflow_source_up == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Camera {{ $labels.source }} of {{ $labels.pipeline }} has sent one picture for {{ $value | humanizeDuration }}.
          action: Restart the camera, or whatever relays it.

      - alert: StreamflowCameraSlow
        expr: streamflow_source_fps < 0.25 * streamflow_source_usual_fps and streamflow_source_up == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Camera {{ $labels.source }} of {{ $labels.pipeline }} has fallen to {{ $value | humanize }} frames a second.
          action: Check the camera and its network. If the new rate is meant, remove the camera and add it again.

      - alert: StreamflowCameraStuck
        expr: streamflow_source_stuck == 1 and ignoring (source) streamflow_running == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A stage of {{ $labels.pipeline }} has not returned from a frame of camera {{ $labels.source }}.
          action: The live page names the stage. stateful(timeout_s=) gives such a camera a new object.

      - alert: StreamflowCallsTimingOut
        expr: |
          increase(streamflow_stage_timeouts_total[5m]) > 0
          unless on (job, instance, pipeline) streamflow_info{kind="serve"}
        labels:
          severity: warning
        annotations:
          summary: Calls of stage {{ $labels.stage }} of {{ $labels.pipeline }} have outlasted their timeout_s.
          action: The log names the camera. Each such call leaves a thread behind, so find what it waits for.

      - alert: StreamflowClipsNotSaved
        expr: increase(streamflow_source_failed_saves_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Event clips of camera {{ $labels.source }} of {{ $labels.pipeline }} have failed to save.
          action: The log gives the cause. Check that their folder can be written, and has room.

      - alert: StreamflowRecordingFailing
        expr: increase(streamflow_source_failed_recordings_total[10m]) > 0 or increase(streamflow_source_lost_frames_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: The recordings of camera {{ $labels.source }} of {{ $labels.pipeline }} lack frames.
          action: The log gives the cause. Check that their folder can be written, has room, and is fast enough.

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

      # Callers who time out by themselves show as cancelled.
      - alert: StreamflowRequestsTimingOut
        expr: |
          rate(streamflow_stage_timeouts_total[1m]) + rate(streamflow_stage_cancelled_total[1m])
          > 0.05 * rate(streamflow_stage_items_total[1m])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.pipeline }} fails to answer {{ $value | humanize }} requests a second in time."
          action: Follow the advice on its live page, or add instances. serve(timeout_s=) refuses at once what would be late.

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
