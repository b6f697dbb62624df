"""How an epoch is dealt out among ranks, which is what gives a position its meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

STATE_VERSION = 2


class Deal(NamedTuple):
    """A stretch of an epoch, in which each of `ranks` took `position` items of those that were left."""

    ranks: int
    together: int  # as in `Dealing`
    position: int


@dataclass(frozen=True)
class Dealing:
    """What a source says of its own way to deal."""

    together: int = 1  # items that it picks for one rank as one batch
    fixed: str | None = None  # why it can't deal the rest of an epoch in another way
    # Plain data on what it has learned of its input, and on which a position rests. Given None, on which any does.
    basis: Callable[[int | None], Any] | None = None
    # Where it is `fixed`: whether a position is known to be the epoch's end, so that nothing is left to deal.
    ends_at: Callable[[int], bool] | None = None


FIXED = Dealing(fixed="this source can't share out the rest of an epoch anew")


@dataclass(frozen=True)
class Past:
    """What a source must know of a restored epoch, beside its position."""

    deals: tuple[Deal, ...] = ()  # that came before, oldest first
    basis: Any = None  # as it was saved. The source refuses to go on if it finds another
    version: int = STATE_VERSION  # of the first state of this epoch, whose order the epoch keeps
    numbers_by_rank: bool = False  # that state counted each rank's items from 0
