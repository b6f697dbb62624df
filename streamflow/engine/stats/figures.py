"""The figures in a reading of a pipeline's counters."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

from streamflow.engine.stats.advice import Advice

LATENCY_BOUNDS_S = tuple(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 1.5, 2, 3, 5, 7))

# A stage's own word on why it is the bottleneck and what to do, or None if it has nothing to add.
Adviser = Callable[["StageStats", "PipelineFigures"], Advice | None]

# What a stage adds to its row of the table.
Remarks = Callable[["StageStats"], list[str]]
# One that waits for "arrivals", from cameras or callers, is paced from outside.
Role = Literal["work", "arrivals"]

_COUNTS = ("items", "frames", "bytes", "errors", "skips", "drops", "repeats", "timeouts", "latency")
_SOURCE_COUNTS = (
    *("frames", "received", "offered", "delivered", "drops", "reconnections", "held_s", "up_s"),
    *("failed_saves", "failed_recordings", "recorded_frames", "lost_frames"),
)
_PRESENT_TIMES = ("usual_call_s", "consumer_step_s")

T = TypeVar("T")


@dataclass(frozen=True)
class Latency:
    """A histogram. `counts[i]` is for times up to `LATENCY_BOUNDS_S[i]`; the last is for longer ones."""

    counts: tuple[int, ...]
    total_s: float

    @property
    def mean_s(self) -> float:
        return self.total_s / max(1, sum(self.counts))

    def quantile(self, share: float) -> float:
        """Estimate the seconds within which a share of the items were done.

        Args:
            share: From 0 to 1, such as 0.99.
        """
        rank = share * sum(self.counts)
        for low, high, count in zip((0.0, *LATENCY_BOUNDS_S), LATENCY_BOUNDS_S, self.counts, strict=False):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return LATENCY_BOUNDS_S[-1] if self.counts[-1] else 0.0

    def __sub__(self, earlier: Self) -> "Latency":
        counts = tuple(now - then for now, then in zip(self.counts, earlier.counts, strict=True))
        return Latency(counts, self.total_s - earlier.total_s)


@dataclass(frozen=True)
class StageStats:
    """One stage's figures. Stages with no queue between them share their starved and blocked times, and the queue.

    Attributes:
        name: Its `name=`, or else its kind, numbered from the second: `map`, `map_2`.
        executor: What it runs on, with so many `workers`.
        items: The items that it gave out, which held so many `frames` and `bytes`. Fused stages all report the bytes
            of their common result.
        errors: Items on which it raised.
        skips: Items that `on_error="skip"` went past.
        drops: Live frames that were dropped, or requests that were refused.
        repeats: Items that were given again to fill a hole, so that ranks stay in step.
        timeouts: Requests, or calls of `stateful`, that outlasted their `timeout_s`.
        last_error: The class of the last error that it raised.
        busy_s: The time spent on items, added up over its workers.
        starved_s: The time that it waited for input.
        blocked_s: The time that it waited for room in the queue after it.
        latency: The time spent on one item, with `mean_s` and `quantile(share)`.
        queue_depth: The items in the queue after it, which can hold `queue_capacity`.
    """

    name: str
    kind: str
    executor: str
    segment: str
    workers: int
    items: int
    frames: int
    bytes: int
    errors: int
    skips: int
    drops: int
    repeats: int
    timeouts: int
    last_error: str
    busy_s: float
    cpu_s: float
    worker_s: float
    working_s: float
    starved_s: float
    blocked_s: float
    latency: Latency = field(repr=False)
    queue_depth: int
    queue_capacity: int
    queue_bytes: int
    tallies: dict[str, float]
    advice: Adviser | None = field(repr=False, compare=False)
    role: Role = field(default="work", repr=False)
    remarks: Remarks | None = field(default=None, repr=False, compare=False)
    calls: tuple[tuple[str, float], ...] = field(default=(), repr=False)  # under way: its camera or "", and its age
    usual_call_s: float = field(default=0.0, repr=False)  # 99% of all its items so far took less
    lanes: int | None = field(default=None, repr=False)  # it takes one item at a time of so many, or of each camera

    @property
    def longest_call_s(self) -> float:
        return max((age_s for _, age_s in self.calls), default=0.0)

    @property
    def under_way_s(self) -> float:
        """The time, within this reading, of calls that `busy_s` lacks since they have not returned."""
        return sum(min(age_s, self.worker_s / self.workers) for _, age_s in self.calls)

    @property
    def cache_hit_share(self) -> float | None:
        """The share of its frames that came from a cache, or None if it has none."""
        return self.tallies["cache_hits"] / max(1, self.frames) if "cache_hits" in self.tallies else None

    @property
    def utilization(self) -> float:
        """The share of its workers' time that it used."""
        return min(1.0, (self.busy_s + self.under_way_s) / self.worker_s) if self.worker_s else 0.0


@dataclass(frozen=True)
class PipelineFigures:
    name: str
    stages: tuple[StageStats, ...]
    running: bool
    elapsed_s: float
    consumer_wait_s: float
    startup_s: float
    items: int
    frames: int
    latency: Latency
    skipped: dict[str, str]
    sources: dict[str, dict[str, Any]]
    consumer_step_s: float = 0.0  # for which the consumer has had its present item
    lag_growth_s: float = 0.0  # by which the latest camera fell behind
    loop_blocked_s: float = 0.0  # for which the caller's event loop stood still while the consumer waited
    process_cpu_s: float = 0.0
    machine_cpu_s: float = 0.0  # of all programs, on the cores that this one may use

    @property
    def fps(self) -> float:
        """The frames that the consumer received each second, without padding."""
        return self.frames / self.elapsed_s if self.elapsed_s else 0.0

    @property
    def wait_share(self) -> float:
        """The share of its time that the consumer waited, from the first item on."""
        # Just after the first item, the wait for it is all that there is to go by.
        startup_s = self.startup_s if self.elapsed_s > 1.1 * self.startup_s else 0.0
        span = self.elapsed_s - startup_s
        return min(1.0, max(0.0, (self.consumer_wait_s - startup_s) / span)) if span > 0 else 0.0

    @property
    def drop_share(self) -> float:
        """The share of the cameras' clips that were dropped, or of the requests that were refused."""
        source = self.stages[0] if self.stages else None
        return source.drops / (source.drops + source.items) if source and source.drops else 0.0

    def since(self, earlier: "PipelineFigures") -> Self:
        """Return the figures for the time between an earlier reading and this one.

        Args:
            earlier: An earlier result of the same pipeline's `stats()`.
        """
        before = {stage.name: stage for stage in earlier.stages}
        stages = tuple(_minus(stage, before[stage.name]) if stage.name in before else stage for stage in self.stages)
        startup_s = max(0.0, self.startup_s - earlier.elapsed_s)  # it is noted only at its end, all at once
        sources = {name: _counted_since(now, earlier.sources.get(name, {})) for name, now in self.sources.items()}
        return dataclasses.replace(_minus(self, earlier), stages=stages, startup_s=startup_s, sources=sources)

    def __getitem__(self, name: str) -> StageStats:
        return {stage.name: stage for stage in self.stages}[name]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def _counted_since(now: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
    if now["frames"] < then.get("frames", 0):  # another camera has taken its name
        return now
    return now | {key: now[key] - then.get(key, 0) for key in _SOURCE_COUNTS if key in now}


def _minus(now: T, then: object) -> T:
    changes: dict[str, Any] = {}
    for name, value in vars(now).items():
        if name in _COUNTS or (name.endswith("_s") and name not in _PRESENT_TIMES):
            changes[name] = value - getattr(then, name)
        elif name == "tallies":
            changes[name] = {key: count - getattr(then, name).get(key, 0) for key, count in value.items()}
    return dataclasses.replace(now, **changes)  # type: ignore[type-var]
