"""Which part of an epoch is this rank's, and the order that all ranks agree on."""

import hashlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from streamflow.engine.envelope import Envelope
from streamflow.engine.holes import FillHoles
from streamflow.engine.plan import Plan
from streamflow.errors import UsageError, check_count

ShardOption = Literal["auto", False] | tuple[int, int]


class Shard(NamedTuple):
    rank: int
    world: int

    def size(self, total: int) -> int:
        """Return the number of items that every rank gives, padding included."""
        return -(-total // self.world)

    def part(self, total: int) -> range:
        """Return this rank's real items. They are consecutive, so that the clips of a file stay together."""
        each, extra = divmod(total, self.world)
        first = self.rank * each + min(self.rank, extra)
        return range(first, first + each + (self.rank < extra))


def check_shard(shard: ShardOption) -> ShardOption:
    if shard is False or shard == "auto":
        return shard
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise UsageError(f'shard must be "auto", False or (rank, world), not {shard!r}')
    rank, world = check_count("the rank", shard[0], least=0), check_count("the world size", shard[1])
    if rank >= world:
        raise UsageError(f"the rank must be below the world size, but shard is {shard!r}")
    return rank, world


def begin_epoch(plan: Plan, shard: ShardOption, seed: int) -> Shard:
    """Declare the epoch's seed and ranks to `plan`, and return this process's shard."""
    own = Shard(*shard) if isinstance(shard, tuple) else Shard(0, 1)
    distributed = sys.modules.get("torch.distributed")  # if nobody has imported it, nobody has set it up
    if shard == "auto" and distributed and distributed.is_available() and distributed.is_initialized():
        own = Shard(distributed.get_rank(), distributed.get_world_size())
    plan.seed, plan.ranks, plan.has_holes = f"{seed}/{plan.epoch}", own.world, own.world > 1
    return own


def stand_ins(plan: Plan, make: Callable[[], Any]) -> list[Envelope]:
    """Return what a run with no real item sends first, so that its padding looks like that of the other ranks."""
    fills = any(isinstance(step, FillHoles) for step in plan.steps)
    # These two make new items of it, which would pass for real ones.
    regroups = any(stage.kind in ("flat_map", "window") for stage in plan.ledger.stages.values())
    if not fills or regroups or (value := make()) is None:
        return []
    envelope = Envelope(value, plan.start, time.monotonic())
    envelope.stand_in = True
    return [envelope]


def permutation(count: int, seed: str | None) -> Sequence[int]:
    """Return the numbers below `count`, shuffled unless `seed` is None."""
    if seed is None:
        return range(count)
    # NumPy keeps the draws of RandomState the same in every version, which saved states rely on.
    words = np.frombuffer(hashlib.sha256(seed.encode()).digest(), "<u4")
    return np.random.RandomState(words).permutation(count).tolist()  # type: ignore[no-any-return]
