"""Which part of an epoch is this rank's, and the order that all ranks agree on."""

import hashlib
import heapq
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_count

ShardOption = Literal["auto", False] | tuple[int, int]


class Shard(NamedTuple):
    rank: int
    world: int

    @classmethod
    def of(cls, spec: Spec) -> "Shard":
        return cls(spec.rank, spec.ranks)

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


def describe_epoch(spec: Spec, shard: ShardOption, seed: int) -> Spec:
    """Return `spec` with the epoch's seed, and this process's rank."""
    own = Shard(*shard) if isinstance(shard, tuple) else Shard(0, 1)
    if shard == "auto" and (distributed := _distributed()):
        own = Shard(distributed.get_rank(), distributed.get_world_size())
    return spec.but(seed=f"{seed}/{spec.epoch}", rank=own.rank, ranks=own.world, holes=own.world > 1)


def agree(subject: Callable[[], str], own: bytes) -> bytes:
    """Return what the first rank to ask has said on `subject`. It waits for no other rank, so it can't hang.

    Without `torch.distributed` the ranks can't hear each other, and each keeps its `own`.
    """
    if (distributed := _distributed()) is None or distributed.get_backend() == "fake":
        return own
    store, digest = distributed.distributed_c10d._get_default_store(), hashlib.sha256(own).hexdigest()
    # Stored by content, so that a thousand epochs with one answer cost the store one copy of it.
    if not store.check([f"streamflow/{digest}"]):
        store.set(f"streamflow/{digest}", zlib.compress(own))
    first = store.compare_set(f"streamflow/{subject()}", "", digest).decode()
    return own if first == digest else zlib.decompress(store.get(f"streamflow/{first}"))


def _distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")  # if nobody has imported it, nobody has set it up
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def permutation(count: int, seed: str | None) -> Sequence[int]:
    """Return the numbers below `count`, shuffled unless `seed` is None."""
    if seed is None:
        return range(count)
    return _generator(seed).permutation(count).data  # it gives plain ints, in a fifth of the memory of a list


def weighted_draws(weights: NDArray[np.float64], seed: str, *, shuffle: bool) -> Sequence[int]:
    """Draw as many rows as there are. Each comes as often as its weight says, rounded up or down by chance."""
    generator, count = _generator(f"{seed}/draws"), len(weights)
    rows = generator.permutation(count)
    rows = rows[weights[rows] > 0]
    ticks = (np.arange(count) + generator.random_sample()) / count
    drawn = rows[np.minimum(np.cumsum(weights[rows]).searchsorted(ticks, "right"), len(rows) - 1)]
    return (generator.permutation(drawn) if shuffle else np.sort(drawn)).data


def deal(order: Sequence[int], counts: Sequence[int], shard: Shard) -> tuple[list[int], int]:
    """Give each video to the rank that has the fewest clips so far. Return this rank's, and the most that any has."""
    loads, own = [(0, rank) for rank in range(shard.world)], []
    for video_id, count in zip(order, counts, strict=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + count, rank))
        if rank == shard.rank:
            own.append(video_id)
    return own, max(loads)[0]


def _generator(seed: str) -> np.random.RandomState:
    # NumPy keeps the draws of RandomState the same in every version, which saved states rely on.
    return np.random.RandomState(np.frombuffer(hashlib.sha256(seed.encode()).digest(), "<u4"))
