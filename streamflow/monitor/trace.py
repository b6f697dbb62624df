"""A timeline of every item through every stage, in the JSON trace format that Perfetto opens."""

import contextlib
import json
import os
import threading
import time
import warnings
from collections.abc import Iterator
from typing import TextIO

from streamflow.engine.envelope import Cursor
from streamflow.engine.pipeline import Pipeline, counters_of
from streamflow.errors import StreamflowError, UsageError, check_count, redact
from streamflow.forks import ProcessBound

FORMAT_VERSION = 1
_BUFFER_BYTES = 64 * 1024
_LOOP = "loop"


@contextlib.contextmanager
def trace(pipeline: Pipeline, path: str | os.PathLike[str], *, max_events: int = 2_000_000) -> Iterator[None]:
    """Write to `path` what each stage of `pipeline` does to each item within this block.

    Open it in Perfetto. Each worker has a row, and each slice is one stage at work on one item, whose position in the
    epoch is the slice's `item`. A batch, or a run of clips that a source plans at once, has that of its first. Fused
    stages take turns frame by frame, so their slices show each one's share of the time, laid end to end. Tracing
    hands small items on one at a time, which slows a pipeline of very cheap stages.

    Args:
        pipeline: The pipeline to trace.
        path: The JSON file. Events go straight to it, at about 100 bytes each. A full disk raises at the block's end.
        max_events: After so many the rest are left out, with a warning.
    """
    if not isinstance(pipeline, Pipeline):
        raise UsageError(f"trace() takes a pipeline first, not a {type(pipeline).__name__}")
    counters, most = counters_of(pipeline), check_count("max_events", max_events)
    if counters.tracer is not None:
        raise UsageError("this pipeline is being traced already")
    name = os.fspath(path)
    try:
        file = open(name, "w", buffering=_BUFFER_BYTES, encoding="ascii")  # noqa: SIM115  # the writer closes it
    except OSError as error:
        raise StreamflowError(f"{name}: the trace can't be written there: {error.strerror}") from error
    writer = counters.tracer = _Writer(file, most)
    try:
        yield
    finally:
        counters.tracer = None
        writer.close(counters.name or "pipeline")
    if writer.failure:
        raise StreamflowError(f"{name}: the trace is cut short: {writer.failure.strerror}") from writer.failure
    if writer.events > most:
        message = f"{name} holds only the first {most:,} of {writer.events:,} events. Raise max_events, or trace less."
        warnings.warn(message, RuntimeWarning, stacklevel=3)


class _Writer(ProcessBound):
    """Called by the loop and by sources' threads. It never raises there: a full disk must not end the epoch."""

    def __init__(self, file: TextIO, max_events: int) -> None:
        self.events = 0
        self.failure: OSError | None = None
        self._file = file
        self._max_events = max_events
        self._origin = time.monotonic()
        self._pid = os.getpid()
        self._rows: dict[str, list[int]] = {}  # by track
        self._row_ends_ns: list[int] = []
        self._quoted: dict[str, str] = {}
        self._lock = threading.Lock()
        # The format is an array whose end may be missing, so the trace of a killed program opens too.
        self._write("[" + self._metadata("process_labels", labels=f"streamflow trace, version {FORMAT_VERSION}"))

    def after_fork(self) -> None:
        super().after_fork()
        self.events, self.failure = 0, None
        if (file := getattr(self, "_file", None)) and not file.closed:
            with open(os.devnull, "wb") as nowhere:  # or the events in its buffer could be written a second time
                os.dup2(nowhere.fileno(), file.fileno(), inheritable=False)

    def __call__(self, stage: str, track: str, start: float, seconds: float, item: Cursor) -> None:
        while isinstance(item, list):  # the outputs of a flat_map count as its input
            item = item[0]
        # Whole nanoseconds, so that rounding can't make one slice overlap the next.
        begin_ns, end_ns = (max(0, round((at - self._origin) * 1e9)) for at in (start, start + seconds))
        with self._lock:
            if self._file.closed:
                return
            self.events += 1
            if self.events > self._max_events:
                return
            if stage not in self._quoted:
                self._quoted[stage] = json.dumps(redact(stage))
            row = self._free_row(f"{stage} (loop)" if track == _LOOP else track, begin_ns, end_ns)
            self._write(
                f',\n{{"name":{self._quoted[stage]},"ph":"X","pid":{self._pid},"tid":{row + 1},'
                f'"ts":{begin_ns / 1e3:.3f},"dur":{(end_ns - begin_ns) / 1e3:.3f},"args":{{"item":{item}}}}}'
            )

    def close(self, pipeline: str) -> None:
        if self.inherited:
            return
        with self._lock:
            self._write(f",\n{self._metadata('process_name', name=redact(pipeline))}\n]\n")
            try:
                self._file.close()
            except OSError as error:
                self.failure = self.failure or error

    def _free_row(self, track: str, begin_ns: int, end_ns: int) -> int:
        """Return a row of the track with room for a slice. Async work overlaps, which one row can't show."""
        rows, ends = self._rows.setdefault(track, []), self._row_ends_ns
        row = next((row for row in rows if ends[row] <= begin_ns), len(ends))
        if row == len(ends):
            name = f"{track} #{len(rows) + 1}" if rows else track
            self._write(",\n" + self._metadata("thread_name", row + 1, name=redact(name)))
            rows.append(row)
            ends.append(0)
        ends[row] = end_ns
        return row

    def _metadata(self, kind: str, row: int = 0, **args: str) -> str:
        return json.dumps({"name": kind, "ph": "M", "pid": self._pid, "tid": row, "args": args})

    def _write(self, text: str) -> None:
        if self.failure is None:
            try:
                self._file.write(text)
            except OSError as error:
                self.failure = error
