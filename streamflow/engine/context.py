"""What a stage is told when it builds its steps."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.dealing import Past
from streamflow.engine.envelope import Cursor, Envelope
from streamflow.engine.resources import Resources
from streamflow.engine.runtime.queue import Queue
from streamflow.engine.spec import Spec
from streamflow.engine.stats.counters import PipelineCounters, StageCounters
from streamflow.system import usable_cores

_PREFETCH = 2
_LIGHT_PREFETCH = 32


@dataclass(frozen=True)
class Settings:
    """What `configure` has set. None stands for the default."""

    prefetch: int | None = None
    max_bytes: int | None = None
    fuse: bool | None = None

    @property
    def fuses(self) -> bool:
        return self.fuse is not False

    def over(self, other: "Settings") -> "Settings":
        """Return these settings, and those of `other` where these have none."""
        return Settings(**vars(other) | {name: value for name, value in vars(self).items() if value is not None})


class RunContext:
    """What all the steps of one run share."""

    def __init__(
        self, settings: Settings, counters: PipelineCounters, resources: Resources, cursor: Cursor, past: Past
    ) -> None:
        self.settings = settings
        self.max_bytes = settings.max_bytes or max(4, usable_cores()) * 64 * 2**20
        self.counters = counters
        self.resources = resources
        self.shared = Resources()  # of this run alone, and closed as soon as it is told to stop
        self.busy_lanes = Counter[Hashable]()  # by name, the items that are with keyed workers. Cameras wait for that
        self.wake_source: Callable[[], None] = lambda: None
        self.past = past
        self.abort: Callable[[BaseException], None] = lambda error: None  # ends the run ahead of queued items
        self.on_delivery: list[Callable[[Any], None]] = []  # called with each item in the consumer's thread
        self.on_handover: list[Callable[[Envelope, float], None]] = []  # the same with its envelope, and the time
        self.on_exhausted: list[Callable[[], None]] = []  # when the consumer asks for more after the last item

        self.outputs_to_skip: dict[int, int] = {}  # on resuming, by the numbers in `Spec.splits`
        while isinstance(cursor, list):
            cursor, split, self.outputs_to_skip[split] = cursor
        self.start = cursor  # the source's first position

    def make_queue(self) -> Queue:
        prefetch = self.settings.prefetch
        return Queue(prefetch or _PREFETCH, prefetch or _LIGHT_PREFETCH, self.max_bytes)


@dataclass(frozen=True)
class StageContext:
    run: RunContext
    input: Spec
    output: Spec
    counters: StageCounters
    fused: tuple[StageCounters, ...] = ()  # of the stages whose work this one does too
    earlier: tuple[Any, ...] = ()  # the stages before this one, as they were written

    @property
    def name(self) -> str:
        return self.counters.name
