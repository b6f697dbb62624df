"""The lengths and shapes that one epoch is planned by. All ranks take the same, and a saved state rests on them."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.progress import DAMAGED, next_epoch_hint
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError
from streamflow.sources.dataset import extents
from streamflow.sources.dataset.measure import Found, Measurer
from streamflow.sources.sharding import Shard, agree
from streamflow.video.pixels.geometry import Canvas, ResizeToBucket
from streamflow.video.sampling import Sampler

Numbers = NDArray[np.int64]

UNKNOWN = -1  # and a video that can't be read has the length 0
_ROW = np.dtype([("length", "<i4"), ("shape", "<i2")])


class Survey:
    """Its generators yield None now and then, so that the caller can stop."""

    def __init__(self, measurer: Measurer, count: int, sampler: Sampler, resize: ResizeToBucket | None) -> None:
        self._measurer = measurer
        self._sampler = sampler
        self._resize = resize
        self._rows = np.zeros(count, _ROW)
        self._rows["length"] = UNKNOWN
        self._agreed = False

    @property
    def lengths(self) -> NDArray[np.int32]:
        """In the sampler's positions."""
        return self._rows["length"]

    @property
    def shapes(self) -> NDArray[np.int16]:
        """The numbers of the buckets of `resize`."""
        return self._rows["shape"]

    @property
    def is_whole(self) -> bool:
        return bool((self.lengths != UNKNOWN).all())

    def as_reached(self, order: Sequence[int]) -> Generator[tuple[int, Found], None, None]:
        """Yield the length of each video as it is now, and its index and span."""
        with closing(self._measurer.ahead(order)) as looked_up:
            for video_id, found in zip(order, looked_up, strict=True):
                length = self.lengths[video_id] = self._sampler.length(found[1]) if found else 0
                yield length, found

    def learn(self, spec: Spec, video_ids: Sequence[int] | None = None) -> Iterator[None]:
        """Measure those of the videos, or of all, that are still unknown."""
        wanted = self.lengths == UNKNOWN
        if video_ids is not None:
            wanted &= np.bincount(np.asarray(video_ids, np.intp), minlength=len(wanted)) > 0
        return self._measure(np.flatnonzero(wanted), self._rows, spec)

    def settle(self, spec: Spec, subject: Callable[[], str], *, again: bool = False) -> Iterator[None]:
        """Learn all videos, and take what the first rank has found. With `again`, try those that could not be read."""
        if spec.ranks == 1 or (self._agreed and not again):
            yield from self.learn(spec)
            return
        rows = self._rows.copy()  # since `len` may ask during a run
        yield from self._measure(np.flatnonzero(rows["length"] <= 0), rows, spec)
        self._rows, self._agreed = np.frombuffer(agree(subject, rows.tobytes()), _ROW).copy(), True

    def _measure(self, video_ids: NDArray[np.intp], rows: NDArray[Any], spec: Spec) -> Iterator[None]:
        if not len(video_ids):
            return
        found = yield from self._measurer.extents(video_ids, Shard.of(spec))
        if (resize := self._resize) is not None:
            canvases, which = np.unique(found[["height", "width", "pixel_aspect"]], return_inverse=True)
            shapes = [resize.bucket(Canvas(*canvas)) if canvas[0] else 0 for canvas in canvases.tolist()]
            rows["shape"][video_ids] = np.take(shapes, which)
        rows["length"][video_ids] = np.where(found["frames"] > 0, extents.lengths_of(found, self._sampler.fps), 0)


def finish(work: Iterator[None]) -> None:
    deque(work, maxlen=0)


def basis_of(facts: Numbers) -> dict[str, Any]:
    """Return a few numbers that change with any of `facts`: what the plan took from the first videos of its order."""
    digest = hashlib.sha256(facts.astype("<i8").tobytes()).hexdigest()[:16]
    # If just one fact changes, these two sums tell which.
    sums = int(facts.sum()), int(facts @ np.arange(len(facts)))
    return {"videos": len(facts), "digest": digest, "sums": [each % 2**48 for each in sums]}


def videos_in(basis: Any) -> int:
    sums = basis.get("sums") if isinstance(basis, dict) else None
    if not isinstance(sums, list) or len(sums) != 2 or not all(type(n) is int for n in [basis.get("videos"), *sums]):
        raise UsageError(DAMAGED)
    return int(basis["videos"])


def check_basis(
    saved: Any, facts: Numbers, unreadable: NDArray[np.bool_], path_at: Callable[[int], str], epoch: int
) -> None:
    """Refuse a state whose position would now mean other clips."""
    if (own := basis_of(facts)) == saved:
        return
    sums = zip(saved["sums"], own["sums"], strict=True)
    change, weighted = ((before - now + 2**47) % 2**48 - 2**47 for before, now in sums)
    what = "several videos have another length or shape"
    if (
        change
        and 0 <= (at := weighted // change) < len(facts)
        and (basis_of(facts + change * (np.arange(len(facts)) == at)) == saved)
    ):
        now = "can't be read" if unreadable[at] else "has another length or shape, or can be read again"
        what = f"{path_at(at)} {now}"
    elif unreadable.any():
        what += f", or can't be read, such as {path_at(int(unreadable.argmax()))}"
    raise UsageError(
        f"the dataset has changed since the state was saved, so its position would mean other clips: {what}. "
        f"Put back what was there. {next_epoch_hint(epoch)}"
    )
