"""Which part of an epoch is this rank's, and the order that all ranks agree on."""

import hashlib
import heapq
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.context import StageContext
from streamflow.engine.dealing import Deal
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_count

ShardOption = Literal["auto", False] | tuple[int, int]

_STORED_BYTES = 4 * 2**20  # torch's TCPStore takes 8 MiB in one value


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


def left_after(runs: Sequence[range], deals: Sequence[Deal]) -> list[range]:
    """Return those of the numbers in `runs` that no rank took in these deals."""
    for ranks, _, position in deals:
        total = sum(map(len, runs))
        runs = _cut(runs, [Shard(rank, ranks).part(total)[position:] for rank in range(ranks)])
    return list(runs)


def own_runs(total: int, context: StageContext) -> tuple[list[range], int]:
    """Return the numbers, among an epoch's `total`, that this run has still to give, and the position where it ends."""
    shard, left = Shard.of(context.output), left_after([range(total)], context.run.past.deals)
    count = sum(map(len, left))
    return _cut(left, [shard.part(count)[context.run.start :]]), shard.size(count)


def own_numbers(total: int, context: StageContext) -> Iterator[tuple[int, int | None]]:
    """Yield each position of this run, with the number in the whole epoch of its item, or None for a hole."""
    runs, end = own_runs(total, context)
    numbers = (number for run in runs for number in run)
    return ((position, next(numbers, None)) for position in range(context.run.start, end))


def _cut(runs: Sequence[range], parts: Sequence[range]) -> list[range]:
    """Lay the runs end to end, and return what lies at the places in `parts`, which are in order."""
    pieces, at, before = [], 0, 0
    for part in parts:
        while part:
            if piece := runs[at][part.start - before : part.stop - before]:
                pieces.append(piece)
                part = part[len(piece) :]
            else:
                at, before = at + 1, before + len(runs[at])
    return pieces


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
    own = Shard(*shard) if isinstance(shard, tuple) else _shard_of_this_process() if shard else Shard(0, 1)
    return spec.but(seed=f"{seed}/{spec.epoch}", rank=own.rank, ranks=own.world, holes=own.world > 1)


def _shard_of_this_process() -> Shard:
    if distributed := _distributed():
        return Shard(distributed.get_rank(), distributed.get_world_size())
    # A launcher has said what the process group will be.
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not rank or not world:
        return Shard(0, 1)
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise UsageError(f"RANK={rank!r} is no rank of WORLD_SIZE={world!r}. Pass shard=(rank, ranks), or shard=False")
    return Shard(int(rank), int(world))


def agree(subject: Callable[[], str], own: bytes) -> bytes:
    """Return what the first rank to ask has said on `subject`. It waits for no other rank, so it can't hang.

    Without `torch.distributed` the ranks can't hear each other, and each keeps its `own`.
    """
    if (distributed := _distributed()) is None or distributed.get_backend() == "fake":
        return own
    store, key, whole = distributed.distributed_c10d._get_default_store(), f"streamflow/{subject()}", memoryview(own)
    pieces = [whole[at : at + _STORED_BYTES] for at in range(0, len(own) + 1, _STORED_BYTES)]
    # Stored by content, so that a thousand epochs with one answer cost the store one copy of it.
    names = [f"streamflow/{hashlib.sha256(piece).hexdigest()}" for piece in pieces]
    by_name = dict(zip(names, pieces, strict=True))
    for name, piece in by_name.items():
        if not store.check([key]) and not store.check([name]):
            store.set(name, zlib.compress(piece, 1))
    agreed = store.compare_set(key, "", " ".join(names)).decode().split()
    if agreed == names:
        return own
    return b"".join(by_name[name] if name in by_name else zlib.decompress(store.get(name)) for name in agreed)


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
