"""What `on_error="skip"` means on the user's stages, and `when=` on a model."""

import numpy as np
import torch

import streamflow as sf
from tests.chains import functions as user
from tests.chains.chain import means
from tests.chains.meanings.stages import is_batch, is_clip, is_numbered, map_items, stateful
from tests.chains.samples import CHOSEN, split, take_rows


def has_rows(sample):
    return is_batch(sample) and sample.value.layout[0] == "B"


def without_bad(samples, line):
    """Yield the samples, with those that the user's code raises on as padding, or left out where none need a place."""
    of_videos = line.steps[0].name != "source" or line.before("decode", "clips")
    keeps_places = line.world > 1 or line.slots or (of_videos and line.has_length)
    line.has_length &= bool(keeps_places)

    for sample in samples:
        if not sample.members:
            if not sample.real or not user.is_bad(sample.value):
                yield sample
            elif keeps_places:
                yield sample.as_padding()
            continue
        rows = list(zip(sample.members, split(sample.value, len(sample.members)), strict=True))
        good = [at for at, (member, clip) in enumerate(rows) if not (member.real and user.is_bad(clip))]
        if keeps_places:
            members = tuple(member if at in good else member.as_padding() for at, member in enumerate(sample.members))
            valid = sample.value.valid & True
            valid[[at for at in range(len(rows)) if at not in good]] = False
            yield sample.but(value=sample.value.replace(valid=valid), members=members) if good else sample.as_padding()
        elif good:
            line.rows_skipped |= len(good) < len(rows)
            yield sample.but(value=take_rows(sample.value, good), members=tuple(sample.members[at] for at in good))


@means(
    "map",
    takes=lambda sample: has_rows(sample) or (is_numbered(sample) and not sample.members),
    weight=2,
    fn=[user.fussy, user.fussy_later],
    on_error=["skip"],
)
def map_or_skip(samples, line, fn, on_error):
    return map_items(without_bad(samples, line), line, user.same)


@means("stateful", takes=lambda it: is_clip(it) or is_batch(it), factory=[user.FussyCounter], on_error=["skip"])
def stateful_or_skip(samples, line, factory, on_error):
    """It counts a clip before it raises, and that count stays."""
    return without_bad(stateful(samples, line, user.Counter), line)


@means(
    "model",
    takes=lambda sample: is_clip(sample) or has_rows(sample),
    module=[user.brightness],
    key=[CHOSEN],
    when=[user.keep_most],
)
def model_when(samples, line, module, key, when):
    def run(frames):
        return module(torch.from_numpy(np.asarray(frames).copy()))

    for sample in samples:
        item = sample.value
        if isinstance(item, sf.Clip):
            result = run(item.frames) if when(item) else None
        else:
            rows = zip(sample.members, split(item, len(item)), run(item.frames), strict=True)
            result = [own if member.real and when(clip) else None for member, clip, own in rows]
        yield sample.but(value=item.replace(extras=item.extras | {key: result}))


@means(
    "model",
    takes=lambda sample: is_clip(sample) or has_rows(sample),
    module=[user.brightness],
    key=[CHOSEN],
    when=[user.fussily_keep_most],
    on_error=["skip"],
)
def model_or_skip(samples, line, module, key, when, on_error):
    """It is `when` that raises, since a module sees only pixels, and those are known only roughly."""
    return model_when(without_bad(samples, line), line, module, key, user.keep_most)
