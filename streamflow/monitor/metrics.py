"""Readings as Prometheus metrics."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from streamflow.engine.stats.advice import CONSUMER
from streamflow.engine.stats.crashes import Crash
from streamflow.engine.stats.evidence import hung_cameras
from streamflow.engine.stats.figures import LATENCY_BOUNDS_S, Latency, StageStats
from streamflow.engine.stats.wording import NEXT_STEPS
from streamflow.monitor.farewell import Farewell
from streamflow.monitor.ranks import rank_and_size
from streamflow.monitor.recent import RecentStats, Watcher, as_label, kind_of, labels_of

# Name after `streamflow_`, the field of the reading, and the help text. Counters are the names that end in `_total`.
_PIPELINE = (
    ("running", "running", "1 while the pipeline is being read or served."),
    ("running_seconds_total", "elapsed_s", "Time for which the pipeline has been read or served."),
    ("delivered_frames_total", "frames", "Frames that the consumer received, without padding."),
    ("delivered_items_total", "items", "Items, usually batches, that the consumer received."),
    ("consumer_wait_seconds_total", "consumer_wait_s", "Time that the consumer waited for its next item."),
    ("consumer_step_seconds", "consumer_step_s", "Time for which the consumer has had its present item."),
    ("loop_blocked_seconds_total", "loop_blocked_s", "Time that the event loop stood still while the consumer waited."),
)
_STAGE = (
    ("stage_frames_total", "frames", "Frames that the stage gave out."),
    ("stage_items_total", "items", "Items that the stage gave out."),
    ("stage_bytes_total", "bytes", "Bytes that the stage gave out."),
    ("stage_errors_total", "errors", "Items on which the stage raised."),
    ("stage_skips_total", "skips", 'Items that on_error="skip" went past.'),
    ("stage_drops_total", "drops", "Frames dropped or requests refused because the pipeline was full."),
    ("stage_timeouts_total", "timeouts", "Requests, or calls of stateful(), that outlasted their timeout_s."),
    ("stage_cancelled_total", "cancelled", "Requests whose callers gave up."),
    ("stage_repeats_total", "repeats", "Items that were given again, to fill a hole and keep ranks in step."),
    ("stage_unwritten_frames_total", "unwritten_frames", "Frames that write() could not get to its target."),
    ("stage_busy_seconds_total", "busy_s", "Time spent on items, added up over the workers."),
    ("stage_worker_seconds_total", "worker_s", "Time that workers were there for, added up over them."),
    ("stage_starved_seconds_total", "starved_s", "Time spent waiting for input."),
    ("stage_blocked_seconds_total", "blocked_s", "Time spent waiting for room in the queue after the stage."),
    ("stage_long_calls", "long_calls", "Calls that have been under way for over 5 s, and are not yet in busy time."),
    ("stage_longest_call_seconds", "longest_call_s", "The age of the oldest call that is under way."),
    ("stage_workers", "workers", "Workers that the stage may use now."),
    ("stage_queue_depth", "queue_depth", "Items in the queue after the stage."),
    ("stage_queue_capacity", "queue_capacity", "Items that the queue after the stage can hold."),
    ("stage_queue_bytes", "queue_bytes", "Bytes in the queue after the stage."),
)
# Of a camera's connection, which the branches of a source share.
_CONNECTION = (
    ("source_up", "up", "1 while the camera is connected."),
    ("source_ended", "ended", "1 once a file or stream has reached its end."),
    ("source_frames_total", "frames", "Frames decoded from the camera."),
    ("source_received_frames_total", "received", "Frames that came from the camera, decoded or not."),
    ("source_fps", "fps", "Frames a second that the camera has lately sent while it was connected."),
    ("source_usual_fps", "usual_fps", "The highest such rate that it has kept up."),
    ("source_still_seconds", "still_s", "Time for which the camera's picture has not changed at all."),
    ("source_failed_saves_total", "failed_saves", "Event clips that could not be saved."),
    ("source_recording", "recording", "1 while record() is on for the camera."),
    ("source_failed_recordings_total", "failed_recordings", "Recordings that could not be written."),
    ("source_lost_frames_total", "lost_frames", "Frames that are missing from recordings."),
    ("source_reconnections_total", "reconnections", "Times that the camera was connected again."),
    ("source_silence_seconds", "since_last_frame_s", "Time since the camera's last frame."),
)
_SOURCE = (
    ("source_stuck", "stuck", "1 while a stage's call for this camera is overdue."),
    ("source_offered_frames_total", "offered", "Frames of the camera that fps= kept for this pipeline."),
    ("source_delivered_frames_total", "delivered", "Frames of the camera that were handed on."),
    ("source_drops_total", "drops", "Frames of the camera that were dropped for a slow consumer."),
    ("source_frame_age_seconds", "frame_age_s", "Time from the capture of the last delivered frame to its delivery."),
    ("source_lag_seconds", "lag_s", "That age, or the age of the oldest frame that is waiting, if that is more."),
)
_BOUNDS = (*map(floatToGoString, LATENCY_BOUNDS_S), "+Inf")


class PipelineCollector:
    """A `prometheus_client` collector. It reads the counters when scraped, and costs nothing in between."""

    def __init__(self, watcher: Watcher, farewell: Farewell | None = None) -> None:
        self._watcher = watcher
        self._farewell = farewell

    def describe(self) -> Iterator[Metric]:
        return _families([], {}, None)

    def collect(self) -> Iterator[Metric]:
        families = _families(self._watcher.read(), self._watcher.crashes(), self._farewell)
        place = rank_and_size()
        for metric in families:
            # The rank may be known only later, and a series of the process that ended would be taken for its death.
            if place and not metric.name.startswith("streamflow_process_"):
                metric.samples = [
                    each._replace(labels=each.labels | {"rank": str(place[0])}) for each in metric.samples
                ]
            if metric.samples:
                yield metric


def family(name: str, text: str, labels: Sequence[str]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"streamflow_{name}", text, labels=labels)


def _families(readings: list[RecentStats], crashes: Mapping[str, Crash], farewell: Farewell | None) -> Iterator[Metric]:
    pipelines = [([label], total) for label, total, _ in readings]
    stages, sources = [], []
    # Running ones come first, since a camera that several pipelines read is reported under the first.
    for label, total, _ in sorted(readings, key=lambda reading: not reading.total.running):
        stages += [([label, name], total[given]) for given, name in labels_of([s.name for s in total.stages]).items()]
        stuck = {name for stage in total.stages for name in hung_cameras(stage, total)}
        sources += [([label, name], figures | {"stuck": name in stuck}) for name, figures in total.sources.items()]
    connections = {figures["connection"]: (labels, figures) for labels, figures in reversed(sources)}
    for table, names, rows in (
        (_PIPELINE, ["pipeline"], [(labels, vars(total)) for labels, total in pipelines]),
        (_STAGE, ["pipeline", "stage"], [(labels, _stage_figures(stage)) for labels, stage in stages]),
        (_CONNECTION, ["pipeline", "source"], [*reversed(connections.values())]),
        (_SOURCE, ["pipeline", "source"], sources),
    ):
        for name, field, text in table:
            metric = family(name, text, names)
            for labels, figures in rows:
                if figures.get(field) is not None:
                    metric.add_metric(labels, float(figures[field]))
            yield metric
    text = "Time from an item's arrival at the source to its delivery."
    yield _histogram("end_to_end", text, ["pipeline"], [(labels, total.latency) for labels, total in pipelines])
    text = "Time that the stage spent on one item."
    yield _histogram("stage", text, ["pipeline", "stage"], [(labels, stage.latency) for labels, stage in stages])
    yield from _verdicts(readings)
    info = family("info", "Always 1. Its kind is loader, job, live or serve.", ["pipeline", "kind"])
    for label, total, _ in readings:
        if total.stages or total.sources:
            info.add_metric([label, kind_of(total)], 1)
    yield info
    yield from _endings(crashes, farewell)


def _stage_figures(stage: StageStats) -> dict[str, Any]:
    calls = {"long_calls": sum(age_s > 5 for _, age_s in stage.calls), "longest_call_s": stage.longest_call_s}
    # A counter that first appears with its first count would show no increase.
    return ({"cancelled": 0} if stage.kind == "requests" else {}) | stage.tallies | vars(stage) | calls


def _endings(crashes: Mapping[str, Crash], farewell: Farewell | None) -> Iterator[Metric]:
    # An age, since a counter whose first sample is 1 shows no increase, and a timestamp needs clocks that agree.
    age = family("crash_age_seconds", "Time since the pipeline last ended with an error.", ["pipeline", "error"])
    for label, crash in crashes.items():
        age.add_metric([label, as_label(crash.error)], time.monotonic() - crash.at)
    started = family("process_start_time_seconds", "When serve_metrics() was called, in Unix time.", [])
    finished = family("process_finished", "1 in the last scrape of a program that ends without an error.", [])
    if farewell:
        started.add_metric([], farewell.started_at)
        finished.add_metric([], farewell.finished)
    yield from (age, started, finished)


def _histogram(what: str, text: str, names: list[str], rows: list[tuple[list[str], Latency]]) -> Metric:
    metric = HistogramMetricFamily(f"streamflow_{what}_latency_seconds", text, labels=names)
    for labels, latency in rows:
        buckets = list(zip(_BOUNDS, itertools.accumulate(latency.counts), strict=True))
        metric.add_metric(labels, buckets, latency.total_s)
    return metric


def _verdicts(readings: list[RecentStats]) -> Iterator[Metric]:
    text = 'Of the stages and "consumer", 1 for the one that limited the pipeline in its last seconds of running.'
    bottleneck = family("bottleneck", text, ["pipeline", "stage"])
    cause = family("bottleneck_cause", "1 for the reason why that stage is slow.", ["pipeline", "cause", "next_step"])
    for label, _, recent in readings:
        why, blamed, *_ = recent.advice or (None, None)
        for given, name in labels_of([*(stage.name for stage in recent.stages), CONSUMER]).items():
            bottleneck.add_metric([label, name], given == blamed)
        for each, next_step in NEXT_STEPS.items():
            cause.add_metric([label, each.value, next_step], each is why)
    yield bottleneck
    yield cause
