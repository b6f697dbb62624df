"""What the decoders return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor


class _Fields:
    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def __repr__(self) -> str:
        lines = (
            f"data (shape): {part.shape}" if name == "data" else f"{name}: {part}" for name, part in vars(self).items()
        )
        return f"{type(self).__name__}:\n" + "".join(f"  {line}\n" for line in lines)


@dataclass(repr=False)
class Frame(_Fields):
    """One picture, with when it is shown on the container's clock, and for how long. It unpacks into those three."""

    data: Tensor
    pts_seconds: float
    duration_seconds: float

    def __post_init__(self) -> None:
        if self.data.ndim != 3:
            raise ValueError(f"a frame has 3 axes, but its data is {list(self.data.shape)}")
        self.pts_seconds, self.duration_seconds = float(self.pts_seconds), float(self.duration_seconds)


@dataclass(repr=False)
class FrameBatch(_Fields):
    """Pictures along any leading axes, which their times have too. Indexing and iterating go along the first."""

    data: Tensor
    pts_seconds: Tensor
    duration_seconds: Tensor

    def __post_init__(self) -> None:
        if self.data.ndim < 3 or {self.pts_seconds.shape, self.duration_seconds.shape} != {self.data.shape[:-3]}:
            shapes = [list(part.shape) for part in vars(self).values()]
            raise ValueError(
                f"the times must have all axes of the data but the last three, yet the shapes are {shapes}"
            )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, key: Any) -> "FrameBatch":
        return FrameBatch(self.data[key], self.pts_seconds[key], self.duration_seconds[key])

    def __iter__(self) -> Iterator["FrameBatch"]:
        return map(FrameBatch, self.data, self.pts_seconds, self.duration_seconds)


@dataclass(repr=False)
class AudioSamples(_Fields):
    """float32 `[channels, samples]`, with when they start on the container's clock."""

    data: Tensor
    pts_seconds: float
    duration_seconds: float
    sample_rate: int

    def __post_init__(self) -> None:
        if self.data.ndim != 2:
            raise ValueError(f"samples have 2 axes, but their data is {list(self.data.shape)}")
        self.pts_seconds, self.sample_rate = float(self.pts_seconds), int(self.sample_rate)
