"""The consumer's side of a batch: bring it to the device, hold it to its shape, and keep frames for the check."""

import pickle
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .workload import ItemWorkload, Workload

CHECKED_BATCHES = 2
_ROWS_OF_THE_LAST = 4


class WrongBatchError(Exception):
    """A batch that isn't what the workload asks for."""


class Evidence(NamedTuple):
    """Delivered frames of one clip, and the frames that they should be."""

    batch: int
    path: str  # of the original, if the clip's file is a copy
    indices: tuple[int, ...]
    frames: NDArray[np.uint8]


class Receiver:
    """Takes batches on trust, as the limit's row needs."""

    def receive(self, batch: Any) -> Any:
        return batch

    def inspect(self, number: int, *, last: bool = False) -> int:
        """Look into the batch just received, and return the number of the next one to look into."""
        return -1


class ItemReceiver(Receiver):
    def __init__(self, workload: ItemWorkload) -> None:
        self.workload = workload
        self.batch: Any = None

    def receive(self, batch: Any) -> Any:
        self.batch = batch
        return batch

    def inspect(self, number: int, *, last: bool = False) -> int:
        from streamflow.bench.workloads.items import expected_batch

        if not np.array_equal(self.batch, expected_batch(self.workload, number)):
            raise WrongBatchError(f"batch {number} holds other items than it should")
        return number + 1 if number + 1 < CHECKED_BATCHES else -1


class FrameReceiver(Receiver):
    def __init__(self, workload: Workload, evidence: Path, channels_first: bool) -> None:
        self.channel_axis = 2 if channels_first else 4  # in memory
        self.workload, self.evidence, self.shape = workload, evidence, workload.shape
        self.chance = random.Random(0)  # the same spots for every loader, so their reference is decoded once
        self.frames = self.slow = self.labels = None

    def receive(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            frames, slow, self.labels = batch.get("frames"), batch.get("slow"), batch.get("labels")
        elif hasattr(batch, "frames"):
            frames, self.labels = batch.frames, getattr(batch, "labels", None)
            slow = getattr(batch, "extras", {}).get("slow")
        else:
            frames, slow = batch, None
        self.frames = self._on_device(frames, self.shape, "frames")
        if stride := self.workload.slow_stride:
            size, length, *rest = self.shape
            self.slow = self._on_device(slow, (size, -(-length // stride), *rest), "slow")
        return self.frames

    def _on_device(self, array: Any, shape: tuple[int, ...], name: str) -> Any:
        torch: Any = sys.modules.get("torch")  # a loader's own Python may have none
        if not isinstance(array, (np.ndarray, torch.Tensor) if torch else np.ndarray):
            found = "nothing" if array is None else f"a {type(array).__name__}"
            raise WrongBatchError(f"it delivers {found} for `{name}`, and not an array or a tensor")
        if array.shape != shape or str(array.dtype) not in ("uint8", "torch.uint8"):
            raise WrongBatchError(f"`{name}` is {array.dtype} {list(array.shape)}, and should be uint8 {list(shape)}")
        # Every loader pays for a dense batch on the device, whether it does that work itself or not.
        if self.workload.device == "cpu":
            dense = np.ascontiguousarray(np.moveaxis(_to_numpy(array), 4, self.channel_axis))
            return np.moveaxis(dense, self.channel_axis, 4)
        array = np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array
        tensor = torch.as_tensor(array).to(self.workload.device).contiguous()
        torch.cuda.current_stream(self.workload.device).synchronize()  # a batch that is only queued hasn't come
        return tensor

    def inspect(self, number: int, *, last: bool = False) -> int:
        workload, clips = self.workload, self.workload.batches[number]
        whole = number < CHECKED_BATCHES
        rows = range(len(clips)) if whole else self.chance.sample(range(len(clips)), len(clips))
        moment = self.chance.randrange(workload.frames)
        times = slice(None) if whole else slice(moment, moment + 1)
        by_row: Any = self.frames
        by_row = by_row.swapaxes(0, workload.layout.index("B"))
        with self.evidence.open("ab") as file:
            for row in rows if whole else rows[: _ROWS_OF_THE_LAST if last else 1]:
                clip, origin = clips[row], workload.origins[clips[row].path]
                pickle.dump(Evidence(number, origin, clip.indices[times], _to_numpy(by_row[row, times])), file)
                if self.slow is not None and (whole or last):
                    indices = clip.indices[:: workload.slow_stride]
                    pickle.dump(Evidence(number, origin, indices, _to_numpy(self.slow[row])), file)
        wanted = [clip.label for clip in clips]
        if workload.slow_stride and (self.labels is None or _to_numpy(self.labels).ravel().tolist() != wanted):
            raise WrongBatchError(f"the `labels` of batch {number} should be {wanted}")
        return number + 1 if number + 1 < CHECKED_BATCHES else self.chance.randint(number + 1, 2 * number + 1)


def _to_numpy(array: Any) -> Any:
    return array.cpu().numpy() if hasattr(array, "cpu") else np.asarray(array)
