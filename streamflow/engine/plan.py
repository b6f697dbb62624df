"""A stage is a description. Compiling adds its steps to a plan, and says what later stages can rely on."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from streamflow.engine.envelope import Cursor, Envelope
from streamflow.engine.holes import FillHoles
from streamflow.engine.resources import Resources
from streamflow.engine.runtime.buffers import Buffers
from streamflow.engine.runtime.queue import Queue
from streamflow.engine.runtime.steps import Head, Operator
from streamflow.engine.stats.counters import Ledger, StageCounters
from streamflow.engine.stats.diagnosis import CONSUMER
from streamflow.errors import UsageError
from streamflow.system import usable_cores

Shape = tuple[int | None, ...]

_PREFETCH = 2
_LIGHT_PREFETCH = 32


@dataclass(frozen=True)
class Settings:
    prefetch: int | None = None
    max_bytes: int | None = None
    fuse: bool = True


class Stage(ABC):
    kind: str
    name: str | None = None
    is_source = False
    views = 1  # how many times the source should give each item
    offers: tuple[str, ...] = ()  # attributes of a source that its pipelines show too

    @abstractmethod
    def compile(self, plan: "Plan") -> None:
        """Add this stage to `plan`. Start nothing: plans are also made for `len` and `explain`."""


class Plan:
    counters: StageCounters  # of the stage that is being compiled
    upcoming: Sequence[Stage]  # the stages after it

    def __init__(
        self, settings: Settings, ledger: Ledger, resources: Resources, *, epoch: int, cursor: Cursor, serving: bool
    ) -> None:
        self.settings = settings
        self.max_bytes = settings.max_bytes or max(4, usable_cores()) * 64 * 2**20
        self.ledger = ledger
        self.resources = resources
        self.epoch = epoch
        self.serving = serving
        self.steps: list[Head | Operator] = []
        self.abort: Callable[[BaseException], None] = lambda error: None  # ends the run ahead of queued items
        self.on_delivery: list[Callable[[Any], None]] = []  # called with each item in the consumer's thread
        self.on_handover: Callable[[Envelope, float], None] | None = None  # the same with its envelope, and the time

        self.outputs_to_skip: dict[int, int] = {}  # on resuming, by the number of the flat_map
        while isinstance(cursor, list):
            cursor, stage, self.outputs_to_skip[stage] = cursor
        self.start = cursor

        # What the stages so far have declared.
        self.item: Literal["value", "request", "pictures", "clip", "batch"] = "value"
        self.shape: Shape | None = None  # of one item's array
        self.count: Callable[[], int] | None = None
        self.uncounted = "its source has no length"
        self.seed = f"0/{epoch}"
        self.ranks = 1
        self.slots: int | None = None
        self.lookahead = 0  # items that must be in flight for the source's routes to pay
        self.items_per_worker = 0  # the same, for each worker
        self.reads_in_runs = False  # a file is read in order, by several workers
        self.parallel_inputs: int | None = None  # how many items can be worked on at once, if that is few
        self.has_holes = False
        self.batched = False
        self.unordered: str | None = None
        self.unresumable: str | None = None
        self.on_demand = False
        self.identity: dict[str, dict[str, Any]] = {}  # what a saved state must agree with
        self.notes: dict[str, Any] = {}  # between stages that know each other

        # What later stages ask of earlier ones, which read it once the run starts.
        self.batch_size: int | None = None
        self.batch_timeout_s: float | None = None
        self.host_buffers: Callable[[], Buffers] = lambda: resources.keep("buffers", Buffers)

    def compile(self, stages: Sequence[Stage]) -> "Plan":
        for number, (stage, name) in enumerate(zip(stages, _unique_names(stages), strict=True)):
            self.counters, self.upcoming = self.ledger.stage(name, stage.kind), stages[number + 1 :]
            stage.compile(self)
        self.fill_holes()
        return self

    def add(self, step: Head | Operator) -> None:
        self.steps.append(step)

    def make_queue(self) -> Queue:
        prefetch = self.settings.prefetch
        return Queue(prefetch or _PREFETCH, prefetch or _LIGHT_PREFETCH, self.max_bytes)

    def fill_holes(self) -> None:
        """Turn the holes so far into padding that looks like the items around it."""
        if self.has_holes and not self.serving:
            self.add(FillHoles(self.shape, self.resources.keep(f"padding {len(self.steps)}", list)))
            self.has_holes = False

    def identify(self, **settings: Any) -> None:
        """Note settings of the current stage that change which items come, or what is in them.

        One that is costly to work out may be a function.
        """
        key, number = self.counters.kind, 1
        while key in self.identity:
            number += 1
            key = f"{self.counters.kind} {number}"
        self.identity[key] = settings

    def lose_count(self, reason: str) -> None:
        self.count, self.uncounted = None, reason

    def lose_order(self, reason: str) -> None:
        self.unordered = reason
        self.unresumable = self.unresumable or reason

    def lose_shape(self) -> None:
        """Note that a user's function decides what the items are from here on."""
        self.item, self.shape = "value", None

    def need_decoded(self) -> None:
        if self.item in ("request", "pictures"):
            raise self.refuse("its input is not decoded yet: put decode() before it")

    def refuse(self, problem: str) -> UsageError:
        return UsageError(f"stage {self.counters.name!r}: {problem}")


def _unique_names(stages: Sequence[Stage]) -> list[str]:
    given = Counter([CONSUMER, *(stage.name for stage in stages if stage.name)])
    if twice := [name for name, uses in given.items() if uses > 1]:
        raise UsageError(f"the stage name {twice[0]!r} is taken: give each stage a name of its own")
    taken, names = set(given), []
    for stage in stages:
        name, number = stage.name or stage.kind, 1
        while not stage.name and name in taken:
            number += 1
            name = f"{stage.kind}_{number}"
        taken.add(name)
        names.append(name)
    return names
