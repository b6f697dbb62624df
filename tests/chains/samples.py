"""What flows between the generators, and the plain ways to put items together and take them apart."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import streamflow as sf

CHOSEN = "chosen"  # the extra that some clips have a result in, and others None


class Refusal(Exception):
    """streamflow must refuse this chain before it gives any item."""


class Senseless(Exception):
    """This chain is a user's mistake that shows only in the items, or has no one meaning. It is not drawn."""


@dataclass(frozen=True)
class Sample:
    """An item, and all that a pipeline should know about it. The value of padding only shows its form."""

    value: Any
    seed: str  # saved states rely on the draws, so they are part of the meaning
    place: Any = 0
    real: bool = True
    slot: int | None = None
    visit: int | None = None  # which video, if its clips come in a row
    turn: int = 0  # in that row
    view: int | None = None
    members: tuple["Sample", ...] | None = None  # of a batch
    own_padding: bool = False  # made by `batch(pad=)`. Any other hole among plain items is a repeat, if it is there
    left_out: bool = False  # of its batch, as a hole among plain items
    entered: Any = None  # the frames that entered the present run of pixel stages
    scale: Any = (1.0, 1.0)
    offset: Any = (0.0, 0.0)
    point: Any = (3.0, 5.0)  # where this point of the source picture lies now
    placed: bool = False  # scale and offset are on show
    meta: Any = None  # this and `last` are given to a clip that is made of bare frames
    last: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def as_padding(self):
        plain = not isinstance(self.value, sf.Batch)
        members = self.members and tuple(member.as_padding().but(left_out=plain) for member in self.members)
        return self.but(real=False, members=members)

    def as_filler(self):
        """Return padding for a place that no item ever had."""
        value = dataclasses.replace(self.value, last=False) if isinstance(self.value, Request) else self.value
        return self.but(value=value).as_padding()

    @property
    def all_real(self):
        return self.real and all(member.all_real for member in self.members or ())

    @property
    def any_real(self):
        return self.real and (self.members is None or any(member.any_real for member in self.members))

    @property
    def frames(self):
        return getattr(self.value, "frames", self.value)


@dataclass(frozen=True)
class Request:
    """The frames that a source asks for, with -1 for a blank one. `video` is None if it can't be read."""

    video: str | None
    numbers: list[int]
    real_frames: int
    video_id: int = -1
    label: int | None = None
    first: bool = True
    last: bool = True
    path: str = ""
    meta: Any = None
    size: tuple[int, int] | None = None  # of the file's frames, even if it is too short
    cameras: Any = ()  # after the first
    cells: Any = None  # extras that come from a table
    zero_s: float = 0.0  # where the row's time 0 lies in the first camera's file


def random_state(seed):
    return np.random.RandomState(np.frombuffer(hashlib.sha256(seed.encode()).digest(), "<u4"))


def shuffled(items, seed):
    return [items[at] for at in random_state(seed).permutation(len(items))]


def is_array(value):
    return isinstance(value, np.ndarray | torch.Tensor)


def is_depth(camera, frames, axis=-1):
    """Whether a camera's frames are 16-bit gray, beside frames that are not."""
    own, first = (str(each.dtype).endswith("uint16") and each.shape[axis] == 1 for each in (camera, frames))
    return own and not first


def pathways_of(item):
    return [key for key in getattr(item, "pathways", ()) if key in item.extras]


def arrange(array, layout, wanted):
    axes = [layout.index(axis) for axis in wanted]
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def with_arrays(value, convert):
    if is_array(value):
        return convert(value)
    if isinstance(value, sf.Clip | sf.Batch):
        fields = "frames", "times", "indices", "valid", "video_ids", "label", "labels", "first", "last", "extras"
        return value.replace(
            **{key: with_arrays(getattr(value, key), convert) for key in fields if hasattr(value, key)}
        )
    if isinstance(value, dict):
        on_host = {"original": value["original"]} if isinstance(value.get("original"), list) else {}
        return {key: with_arrays(part, convert) for key, part in value.items()} | on_host
    return type(value)(with_arrays(part, convert) for part in value) if isinstance(value, tuple | list) else value


def stack(values):
    first = values[0]
    if any(value is None for value in values):
        return values
    if isinstance(first, sf.Clip):
        fields = "frames", "times", "indices", "valid", "path", "video_id", "label", "first"
        columns = [stack([getattr(clip, field) for clip in values]) for field in fields]
        extras = {key: [clip.extras[key] for clip in values] for key in first.extras}
        extras = {key: column if key == "original" else stack(column) for key, column in extras.items()}
        rest = {"meta": [clip.meta for clip in values], "last": stack([clip.last for clip in values])}
        batch = sf.Batch(*columns, extras, pathways=tuple(pathways_of(first)), **rest)
        return batch.replace(**{"labels": None} if first.label is None else {})
    if isinstance(first, dict):
        return {key: stack([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(list(column)) for column in zip(*values, strict=True))
    if is_array(first) and len({value.shape for value in values}) > 1:
        raise Senseless("arrays of different shapes")
    if isinstance(first, torch.Tensor):
        return torch.stack(values)
    return np.array(values) if isinstance(first, np.ndarray | np.generic | int | float) else values


def is_clips(value):
    """Whether a hole in the place of `value` becomes padding."""
    return isinstance(value, sf.Clip | sf.Batch)


def take_rows(batch, rows):
    if isinstance(batch, sf.Batch):
        fields = (
            "frames",
            "times",
            "indices",
            "valid",
            "paths",
            "video_ids",
            "labels",
            "first",
            "last",
            "meta",
            "extras",
        )
        columns = {key: getattr(batch, key) for key in fields if getattr(batch, key) is not None}
        return batch.replace(**take_rows(columns, rows))
    if isinstance(batch, dict):
        return {key: take_rows(column, rows) for key, column in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take_rows(column, rows) for column in batch)
    return batch[rows] if is_array(batch) else [batch[row] for row in rows]


def split(batch, count):
    if isinstance(batch, sf.Batch):
        lay_out = {key: arrange(batch.extras[key], batch.layout, "BTHWC") for key in pathways_of(batch)}
        labels = [None] * count if batch.labels is None else batch.labels.tolist()
        arrays = arrange(batch.frames, batch.layout, "BTHWC"), batch.times, batch.indices, batch.valid
        facts = batch.paths, batch.video_ids.tolist(), labels, batch.first.tolist()
        pathways = tuple(key for key, frames in lay_out.items() if frames.shape[1] == arrays[0].shape[1])
        rows = zip(*arrays, *facts, split(batch.extras | lay_out, count), batch.meta, batch.last.tolist(), strict=True)
        return [sf.Clip(*row, meta=meta, last=last, pathways=pathways) for *row, meta, last in rows]
    if isinstance(batch, dict):
        columns = {key: split(column, count) for key, column in batch.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    if isinstance(batch, tuple):
        return list(zip(*(split(column, count) for column in batch), strict=True))
    return list(batch)
