"""What is known, before any item flows, about the items between two stages."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.dealing import FIXED, Dealing
from streamflow.engine.workers.scope import Scope

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Scheduling:
    """What a source knows about how to share out its items among workers. It bears on speed alone."""

    lookahead: int = 0  # items that must be in flight for their affinities to pay
    items_per_worker: int = 0  # the same, for each worker
    in_runs: bool = False  # an input is read in order, by several workers
    parallel_inputs: int | None = None  # how many items can be worked on at once, if that is few


@dataclass(frozen=True)
class Batched:
    """What a batch was made of."""

    size: int
    members: "Spec"
    split: Callable[[Any, int], list[Any]]  # from a batch and its number of rows to those rows
    take: Callable[[Any, list[int], int], Any]  # from a batch, some rows and its number of rows to a batch of those
    timed: bool  # it may be cut short by a time-out, so its bounds differ from run to run


@dataclass(frozen=True)
class Spec:
    """A reason, where a field holds one, is a clause for an error message. None means that there is no such limit."""

    # The run
    epoch: int = 0
    seed: str = ""
    rank: int = 0
    ranks: int = 1
    serving: bool = False  # each item is a request, and somebody waits for its answer
    on_demand: bool = False  # the source gives items in rounds, of which only a few are under way
    live: bool = False  # items come by the clock, so only those of one lane have an order

    # Each item
    item: type = object  # `object` where a user's function decides
    shape: Shape | None = None  # of its array
    color: str | None = None  # what its frames were decoded to, such as "bgr", or "gray16" for depth
    sound: tuple[int, int] | None = None  # the sample rate and the channels of its sound
    views: tuple[str, ...] = ()  # the names of the extras that hold versions of its frames
    batch: Batched | None = None
    decoded: bool = False  # it is a decoded clip, or was made of such
    extras: frozenset[str] = frozenset()  # those that stages have given it, and that outlive the user's code
    remote: bool = False  # some are requests for videos that lie on a server
    scope: Scope | None = None  # what all work on it must be done in, as on a GPU

    # The items together
    count: Callable[[], int] | None = None
    uncounted: str = "its source has no length"
    slots: int | None = None  # so many lanes take strict turns
    repeatable: bool = False  # the source could give each item several times
    unordered: str | None = None
    gaps: str | None = None  # why the items of a lane don't go on from each other
    unresumable: str | None = None
    splits: tuple[int, ...] = ()  # the numbers, in a cursor, of the stages that make several items of one
    dealing: Dealing = FIXED
    scheduling: Scheduling = Scheduling()
    holes: bool = False  # some places may have no item

    def but(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)

    def without_count(self, reason: str) -> "Spec":
        return self.but(count=None, uncounted=reason)

    def without_order(self, reason: str) -> "Spec":
        return self.but(unordered=reason, unresumable=self.unresumable or reason)

    def without_form(self) -> "Spec":
        """Return the spec of what a user's function makes of these items."""
        return self.but(item=object, shape=None)
