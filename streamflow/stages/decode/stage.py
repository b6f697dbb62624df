"""`decode`."""

import logging
from dataclasses import dataclass
from typing import Literal

from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.worker_step import Call, Executor, Workers, check_workers
from streamflow.engine.stats import diagnosis
from streamflow.engine.stats.counters import MAX_REMEMBERED_FILES, Ledger
from streamflow.engine.stats.snapshot import StageStats, Stats
from streamflow.errors import VideoError, check_choice, check_count
from streamflow.stages.decode.work import DecodeWork, Spread
from streamflow.system import usable_cores
from streamflow.video.decode.clip_reader import Look
from streamflow.video.decode.reader import BACKENDS
from streamflow.video.decode.reader_pool import ReaderPool
from streamflow.video.pixels.convert import COLORS

_WASTEFUL = 3  # frames decoded per frame delivered

_log = logging.getLogger("streamflow")


def decode(
    color: Literal["rgb", "bgr", "gray"] = "rgb",
    *,
    workers: Workers = "auto",
    executor: Executor = "thread",
    on_error: Literal["raise", "skip"] = "raise",
    max_skips: int = 100,
    backend: Literal["pyav", "opencv"] = "pyav",
    name: str | None = None,
) -> Pipeline:
    """Turn each request of a source into a `Clip` of uint8 frames `[T, H, W, C]`.

    With `on_error="skip"` a clip that can't be read becomes padding, for up to `max_skips` files an epoch.
    """
    check_choice("color", color, tuple(COLORS))
    check_choice("on_error", on_error, ("raise", "skip"))
    check_choice("backend", backend, tuple(BACKENDS))
    check_workers(workers, executor)
    budget = check_count("max_skips", max_skips, least=0)
    return Pipeline(Decode(color, workers, executor, budget if on_error == "skip" else None, backend, name))


@dataclass(eq=False)
class Decode(Stage):
    kind = "decode"

    color: str
    workers: Workers
    executor: Executor
    max_skips: int | None  # None raises at once
    backend: str
    name: str | None

    def compile(self, plan: Plan) -> None:
        if plan.batched or plan.item == "clip":
            raise plan.refuse("its input is decoded already")
        if plan.item == "pictures" and self.executor not in ("thread", "inline"):
            raise plan.refuse('a live source decodes in this process, so the executor must be "thread"')
        work = DecodeWork(Look(self.color, self.backend), skips=self.max_skips is not None)
        call = Call(plan, work, workers=self.workers, executor=self.executor)
        call.follows_routes = True
        call.jobs_per_worker = max(call.jobs_per_worker, plan.items_per_worker)
        call.lookahead = plan.lookahead
        frames = plan.shape[0] if plan.shape else None
        ahead = frames * call.window_size if frames and plan.reads_in_runs else None
        work.spread = Spread(call.workers, plan.parallel_inputs, ahead, plan.max_bytes)
        work.readers = ReaderPool((plan.slots or 0) + 2 * call.workers)
        if self.max_skips is not None:
            call.on_skip = _SkipBudget(plan.ledger, None if plan.serving else self.max_skips).spend
            plan.has_holes = True
        plan.counters.advice = advise
        plan.notes["decodes pictures"] = plan.item == "pictures"
        plan.identify(color=self.color)
        plan.item, plan.shape = "clip", (frames, None, None, work.look.channels)
        plan.add(call)


class _SkipBudget:
    def __init__(self, ledger: Ledger, most: int | None) -> None:
        self._ledger = ledger
        self._most = most
        self._paths: set[str] = set()

    def spend(self, path: str, cause: str) -> VideoError | None:
        listed = self._ledger.skipped
        if path not in listed and len(listed) < MAX_REMEMBERED_FILES:
            _log.warning("Skipping %s: %s", path, cause)
            listed[path] = cause
        if self._most is None:
            return None
        self._paths.add(path)
        if len(self._paths) <= self._most:
            return None
        return VideoError(path, f"{cause} That is more than max_skips={self._most} unreadable files in this epoch.")


def advise(stage: StageStats, stats: Stats) -> str | None:
    """Say what to do when decoding, or a stage that is fused into it, is the bottleneck."""
    head = stats[stage.segment]
    if not head.frames:
        return None
    if diagnosis.waits_for_storage(head, stats):
        return (
            "Storage is slow: its workers spend most of their time waiting for files. "
            "Give it more workers than cores, or bring the videos closer, with cache() or a local copy."
        )
    steps = []
    if head.executor in ("thread", "process", "inline") and head.workers < usable_cores():
        steps.append(f"Give {head.name!r} more workers than its {head.workers}: there are {usable_cores()} cores.")
    if (waste := head.tallies.get("frames_decoded", 0) / head.frames) > _WASTEFUL:
        steps.append(
            f"It decodes {waste:.0f} frames for each one delivered. Decode less: add cache(), "
            're-encode with `streamflow prepare`, or use sampling="keyframe".'
        )
    elif not steps or diagnosis.cores_are_full(stats):
        more_cores = (
            "add nodes to the cluster" if head.executor == "ray" else 'move it to more cores with executor="ray"'
        )
        steps = [
            "More workers will not help, so make decoding cheaper: shrink the videos with `streamflow prepare`, "
            f"add cache(), or {more_cores}."
        ]
    return " ".join(steps)
