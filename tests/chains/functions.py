"""A user's own functions. Worker processes import them from here."""

import random

import numpy as np

import streamflow as sf


def _no_padding(item):
    assert not isinstance(item, sf.Clip) or item.valid.any(), "a user's function was given padding"
    return item


def same(item):
    return _no_padding(item)


async def same_later(item):
    return _no_padding(item)


def only_own_extras(item):
    return _no_padding(item).replace(extras={"last": item.indices[..., -1:]})


def more_extras(item):
    return _no_padding(item).replace(extras=item.extras | {"doubled": item.indices * 2})


def with_point(clip):
    return _no_padding(clip).replace(extras=clip.extras | {"point": clip.geometry.points([3, 5])})


def with_draw(clip):
    return _no_padding(clip).replace(extras=clip.extras | {"draw": clip.rng.random(1)})


def last_and_first(times, meta, rng):
    return [len(times) - 1, 0]


def is_for_training(row):
    return row["split"] == "train"


def upside_down(clip):
    return _no_padding(clip).replace(frames=np.asarray(clip.frames)[:, ::-1])


def frames_only(item):
    return _no_padding(item).frames


def frames_and_label(clip):
    return _no_padding(clip).frames, clip.label


def as_dict(clip):
    return {"frames": _no_padding(clip).frames, "id": clip.video_id}


def as_float(clip):
    return number_of(clip) + 0.5


def as_floats(clip):
    return as_float(clip), np.full(2, as_float(clip))


def as_actions(clip):
    return {"id": number_of(clip), "action": np.full((3, 2), as_float(clip)), "action_is_pad": np.zeros(3, bool)}


def all_ones(item):
    if isinstance(item, dict):
        return {key: all_ones(part) for key, part in item.items()}
    if isinstance(item, tuple):
        return tuple(map(all_ones, item))
    if getattr(item, "ndim", 0):
        item[...] = 1  # in place, since it is a copy
    return item


def roll_at_random(frames):
    """Draws from each of the three global generators."""
    import torch

    shifts = random.randrange(9), int(np.random.randint(50)), int(torch.randint(3, ()))
    return torch.from_numpy(np.roll(frames.numpy(), shifts, (2, 3, 1)))


def as_clip(frames):
    return sf.Clip(frames)


def reverse_rows(batch):
    if not isinstance(batch, sf.Batch):
        return batch[::-1]
    fields = "frames", "times", "indices", "valid", "paths", "video_ids", "labels", "first", "last", "meta"
    columns = {field: getattr(batch, field)[::-1] for field in fields if getattr(batch, field) is not None}
    return batch.replace(**columns, extras={key: column[::-1] for key, column in batch.extras.items()})


def number_of(item):
    """Return a number that doesn't depend on pixels, which a resize gives only roughly."""
    if isinstance(_no_padding(item), sf.Clip):
        return int(item.indices[0]) + item.video_id
    if isinstance(item, sf.Batch):
        return int(item.indices[item.valid].sum()) // 2
    if isinstance(item, str):
        return ord(item[-5])
    return int(np.asarray(item["id"] if isinstance(item, dict) else item[1] if isinstance(item, tuple) else item).sum())


def keep_most(item):
    return number_of(item) % 5 != 2


def keep_few(item):
    return number_of(item) % 3 == 1


def is_bad(item):
    if isinstance(item, sf.Batch):
        return any(clip.valid.any() and is_bad(clip) for clip in item.clips())
    return number_of(item) % 4 == 1


def fussy(item):
    if is_bad(item):
        raise ValueError("a bad item")
    return item


async def fussy_later(item):
    return fussy(item)


def fussily_keep_most(clip):
    return keep_most(fussy(clip))


def twice(item):
    return [_no_padding(item), item]


def up_to_three(item):
    for _ in range(3 - number_of(item) % 4):
        yield item


async def twice_later(item):
    for _ in range(2):
        yield _no_padding(item)


def each_frame(clip):
    for at in range(int(_no_padding(clip).valid.sum())):
        rows = {field: getattr(clip, field)[at : at + 1] for field in ("frames", "times", "indices", "valid")}
        yield clip.replace(**rows, first=clip.first and not at, last=clip.last and at + 1 == int(clip.valid.sum()))


def real_clips(batch):
    return [clip for clip in batch.clips() if clip.valid.any()]


class Counter:
    def __init__(self):
        self.seen = 0

    def __call__(self, clip):
        self.seen += 1
        return _no_padding(clip).replace(extras=clip.extras | {"seen": self.seen})


class FussyCounter(Counter):
    def __call__(self, clip):
        return fussy(super().__call__(clip))


def brightness(frames):
    return frames.flatten(1).float().mean(1) / (65535 if str(frames.dtype).endswith("uint16") else 255)
