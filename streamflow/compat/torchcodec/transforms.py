"""Resizing and cropping that the decoder does to each frame as it comes, so that no whole frames are kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

Size = tuple[int, int]


class DecoderTransform(ABC):
    """Gives frames of `size`, which is a height and a width."""

    def __init__(self, size: Sequence[int]) -> None:
        if size is None or len(size) != 2:
            raise ValueError(f"{type(self).__name__} takes a size of (height, width), not {size!r}")
        self.size = size

    @abstractmethod
    def filter_for(self, before: Size) -> str:
        """Return FFmpeg's filter for frames of this size."""


class Resize(DecoderTransform):
    """Bilinear, with antialiasing."""

    def filter_for(self, before: Size) -> str:
        return f"scale={self.size[1]}:{self.size[0]}:flags=bilinear"


class CenterCrop(DecoderTransform):
    """The middle of each frame."""

    def filter_for(self, before: Size) -> str:
        if before[0] < self.size[0] or before[1] < self.size[1]:
            raise RuntimeError(f"frames of {before} are too small for a crop of {self.size}")
        return f"crop={self.size[1]}:{self.size[0]}:exact=1"


class RandomCrop(DecoderTransform):
    """One place for all frames of a decoder, drawn from torch's generator when the decoder is made."""

    def filter_for(self, before: Size) -> str:
        if before[0] < self.size[0] or before[1] < self.size[1]:
            raise ValueError(f"frames of {before} are too small for a crop of {self.size}")
        top, left = (int(torch.randint(whole - part + 1, ())) for whole, part in zip(before, self.size, strict=True))
        return f"crop={self.size[1]}:{self.size[0]}:{left}:{top}:exact=1"


# torchvision's transforms of the same names, and the values that their other settings must have
_FROM_TORCHVISION: dict[type[DecoderTransform], dict[str, tuple[Any, ...]]] = {
    Resize: {"interpolation": ("bilinear",), "antialias": (True, None)},
    CenterCrop: {},
    RandomCrop: {"padding": (None,), "pad_if_needed": (False,), "fill": (0,), "padding_mode": ("constant",)},
}


def filters_for(transforms: Sequence[Any], size: Size) -> list[str]:
    """Return FFmpeg's filters for RGB frames of `size`."""
    filters = []
    for transform in map(_own, transforms):
        if not all(int(side) == side > 0 for side in transform.size):
            raise RuntimeError(f"a size must be whole numbers above 0, not {transform.size}")
        filters.append(transform.filter_for(size))
        size = transform.size[0], transform.size[1]
    return filters


def _own(transform: Any) -> DecoderTransform:
    if isinstance(transform, DecoderTransform):
        return transform
    names = {
        each.__name__ for each in type(transform).__mro__ if each.__module__.startswith("torchvision.transforms.v2")
    }
    for kind, settings in _FROM_TORCHVISION.items():
        if kind.__name__ in names:
            for name, allowed in settings.items():
                if getattr(value := getattr(transform, name), "value", value) not in allowed:
                    raise ValueError(f"in a decoder, {kind.__name__} needs {name}={allowed[0]!r}, not {value!r}")
            return kind(transform.size)
    raise ValueError(
        f"a decoder takes Resize, CenterCrop and RandomCrop, from here or torchvision's v2, not {transform!r}"
    )
