"""Readings as Prometheus metrics."""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from streamflow.engine.stats import diagnosis
from streamflow.engine.stats.figures import LATENCY_BOUNDS_S, Latency
from streamflow.errors import redact
from streamflow.monitor.recent import RecentStats, Watcher, as_label

# Name after `streamflow_`, the field of the reading, and the help text. Counters are the names that end in `_total`.
_PIPELINE = (
    ("running", "running", "1 while the pipeline is being read or served."),
    ("running_seconds_total", "elapsed_s", "Time for which the pipeline has been read or served."),
    ("delivered_frames_total", "frames", "Frames that the consumer received, without padding."),
    ("delivered_items_total", "items", "Items, usually batches, that the consumer received."),
    ("consumer_wait_seconds_total", "consumer_wait_s", "Time that the consumer waited for its next item."),
)
_STAGE = (
    ("stage_frames_total", "frames", "Frames that the stage gave out."),
    ("stage_items_total", "items", "Items that the stage gave out."),
    ("stage_bytes_total", "bytes", "Bytes that the stage gave out."),
    ("stage_errors_total", "errors", "Items on which the stage raised."),
    ("stage_skips_total", "skips", "Unreadable clips that became padding."),
    ("stage_drops_total", "drops", "Frames dropped or requests refused because the pipeline was full."),
    ("stage_busy_seconds_total", "busy_s", "Time spent on items, added up over the workers."),
    ("stage_worker_seconds_total", "worker_s", "Time that workers were there for, added up over them."),
    ("stage_starved_seconds_total", "starved_s", "Time spent waiting for input."),
    ("stage_blocked_seconds_total", "blocked_s", "Time spent waiting for room in the queue after the stage."),
    ("stage_workers", "workers", "Workers that the stage may use now."),
    ("stage_queue_depth", "queue_depth", "Items in the queue after the stage."),
    ("stage_queue_capacity", "queue_capacity", "Items that the queue after the stage can hold."),
    ("stage_queue_bytes", "queue_bytes", "Bytes in the queue after the stage."),
)
_SOURCE = (
    ("source_up", "up", "1 while the camera is connected."),
    ("source_frames_total", "frames", "Frames decoded from the camera."),
    ("source_delivered_frames_total", "delivered", "Frames of the camera that were handed on."),
    ("source_drops_total", "drops", "Frames of the camera that were dropped for a slow consumer."),
    ("source_reconnections_total", "reconnections", "Times that the camera was connected again."),
    ("source_frame_age_seconds", "frame_age_s", "Age of the camera's last delivered frame at its delivery."),
    ("source_silence_seconds", "since_last_frame_s", "Time since the camera's last frame."),
)
_ADDRESS = re.compile(
    r"://|^(?!/dev/)/|\.(mp4|m4v|mov|mkv|webm|avi|m?ts|mpe?g|m?jpe?g|flv|wmv|og[gv]|gif|3gp|h26[45])$", re.I
)
_HOST = re.compile(r"://(?:[^/]*@)?([\w.-]+)")
_BOUNDS = (*map(floatToGoString, LATENCY_BOUNDS_S), "+Inf")


class PipelineCollector:
    """A `prometheus_client` collector. It reads the counters when scraped, and costs nothing in between."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def describe(self) -> Iterator[Metric]:
        return _families([])

    def collect(self) -> Iterator[Metric]:
        return (metric for metric in _families(self._watcher.read()) if metric.samples)


def family(name: str, text: str, labels: Sequence[str]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"streamflow_{name}", text, labels=labels)


def _families(readings: list[RecentStats]) -> Iterator[Metric]:
    pipelines = [([label], total) for label, total, _ in readings]
    stages, sources = [], []
    for label, total, _ in readings:
        stages += [([label, name], total[given]) for given, name in _labels([s.name for s in total.stages]).items()]
        cameras = _labels(list(total.sources), _without_address)
        sources += [([label, name], total.sources[given]) for given, name in cameras.items()]
    for table, names, rows in (
        (_PIPELINE, ["pipeline"], [(labels, vars(total)) for labels, total in pipelines]),
        (_STAGE, ["pipeline", "stage"], [(labels, vars(stage)) for labels, stage in stages]),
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


def _labels(names: list[str], shown: Callable[[str], str] = str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name in names:
        labels[name] = as_label(shown(name), labels.values())
    return labels


def _without_address(camera: str) -> str:
    """A camera with no name goes by its file or URL, whose path may hold a key. Keep only what tells them apart."""
    if not _ADDRESS.search(camera):
        return camera
    host = _HOST.search(redact(camera))
    return f"{host[1] if host else 'file'}-{zlib.crc32(ascii(redact(camera)).encode()) & 0xFFFF:04x}"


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
        blamed, why = recent.bottleneck, diagnosis.find_cause(recent)
        for given, name in _labels([*(stage.name for stage in recent.stages), diagnosis.CONSUMER]).items():
            bottleneck.add_metric([label, name], given == blamed)
        for each in diagnosis.Cause:
            cause.add_metric([label, each.value, diagnosis.NEXT_STEPS[each]], each is why)
    yield bottleneck
    yield cause
