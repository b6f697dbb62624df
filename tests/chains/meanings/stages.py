"""What the stages on whole items mean: the user's own, batches, windows and tensors."""

import numpy as np
import torch

import streamflow as sf
from tests.chains import functions as user
from tests.chains.chain import means
from tests.chains.inputs import NewTarget
from tests.chains.meanings.pixels import is_encoded, is_picture, new_clip, with_facts
from tests.chains.samples import (
    CHOSEN,
    Refusal,
    Request,
    Sample,
    Senseless,
    arrange,
    is_array,
    is_clips,
    is_depth,
    pathways_of,
    split,
    stack,
    with_arrays,
)

ORDERED = [True] * 5 + [False]
AT_ONCE = {user.same_later: user.same, user.twice_later: user.twice}


def anything(sample):
    return True


def is_decoded(sample):
    return not is_encoded(sample)


def is_clip(sample):
    return isinstance(sample.value, sf.Clip)


def is_batch(sample):
    return isinstance(sample.value, sf.Batch) and sample.members is not None


def is_numbered(sample):
    """Whether `user.number_of` can tell it from others, without looking at pixels or unmarked padding."""
    value = sample.value
    if isinstance(value, sf.Clip | sf.Batch | str):
        return True
    if isinstance(value, Request | list) or (sample.members and not sample.all_real):
        return False
    number = np.asarray(value["id"] if isinstance(value, dict) else value[1] if isinstance(value, tuple) else value)
    return number.dtype == np.int64


def keep_order(line, ordered):
    if not ordered:
        if line.slots:
            raise Refusal("it would mix up the slots")
        line.ordered = line.has_state = False


def need_order(line):
    if not line.ordered:
        raise Senseless("what goes together depends on timing")


@means("map", takes=anything, fn=[user.same, user.same_later], ordered=ORDERED)
def map_items(samples, line, fn, ordered=True):
    keep_order(line, ordered)
    for sample in samples:
        yield sample.but(value=with_facts(AT_ONCE.get(fn, fn)(sample.value), sample))


@means(
    "map",
    takes=is_clip,
    weight=3,
    fn=[
        user.only_own_extras,
        user.more_extras,
        user.upside_down,
        user.frames_only,
        user.frames_and_label,
        user.as_dict,
        user.as_float,
        user.as_floats,
        user.as_actions,
    ],
)
def map_clips(samples, line, fn):
    return map_items((sample.but(value=with_twins(sample.value, line)) for sample in samples), line, fn)


def with_twins(clip, line):
    """The first camera and the first view are `frames` by another name, so they follow what a function does to it."""
    alike = [key for key in pathways_of(clip) if key != "slow" and np.array_equal(clip.extras[key], clip.frames)]
    first_views = [name for step in line.before("views") if (name := next(iter(step.options))) in alike]
    return clip.replace(extras=clip.extras | dict.fromkeys(alike[:1] + first_views, clip.frames))


@means(
    "map",
    takes=lambda sample: is_picture(sample) and sample.frames.ndim == 4 and not is_clip(sample),
    fn=[user.as_clip],
)
def map_frames(samples, line, fn):
    return (sample.but(value=with_facts(new_clip(sample.value, sample), sample)) for sample in samples)


@means(
    "map",
    takes=lambda sample: is_batch(sample) and sample.value.layout[0] == "B",
    weight=2,
    fn=[user.more_extras, user.only_own_extras, user.frames_only],
)
def map_batches(samples, line, fn):
    if fn is not user.more_extras and any(it.value.pathways for it in samples):
        raise Senseless("the batch would name a pathway that it lacks")
    if fn is user.frames_only and not all(it.all_real and it.value.layout == "BTHWC" for it in samples):
        raise Senseless("the user's function hides which rows are padding, or which axis is which")
    return map_items(samples, line, fn)


def is_reversible(sample):
    if not is_batch(sample):
        return sample.members and sample.all_real and isinstance(sample.value, np.ndarray) and sample.value.ndim == 1
    parts = [*vars(sample.value).values(), *sample.value.extras.values()]
    return sample.value.layout[0] == "B" and not any(isinstance(part, torch.Tensor) for part in parts)


@means("map", takes=is_reversible, weight=3, fn=[user.reverse_rows])
def reorder_rows(samples, line, fn):
    """The rows take along what they show. Their seeds stay in place, since nothing says where a row went."""
    in_buckets = any({"lengths", "buckets"} & step.options.keys() for step in line.steps[: line.at])
    for sample in samples:
        if not sample.real:  # a batch that was skipped whole reaches no function
            yield sample
            continue
        if in_buckets and not sample.all_real:
            raise Senseless("the places that fill up a bucket have no seeds to take over")
        pairs = zip(sample.members[::-1], sample.members, strict=True)
        yield sample.but(value=fn(sample.value), members=tuple(a.but(seed=b.seed, place=b.place) for a, b in pairs))


@means("filter", takes=is_numbered, weight=3, fn=[user.keep_most, user.keep_few], ordered=ORDERED)
def filter_items(samples, line, fn, ordered=True):
    if line.slots and not is_batched(line):
        raise Refusal("it would shift the slots")
    keep_order(line, ordered)
    line.has_length &= line.world > 1
    for sample in samples:
        if not sample.real or fn(sample.value):
            yield sample
        elif line.world > 1:
            yield sample.as_padding()


def is_batched(line):
    depth = 0
    for step in line.before("batch", "unbatch", "stateful", "flat_map"):
        depth = depth + {"batch": 1, "unbatch": -1}[step.name] if step.name.endswith("batch") else 0
    return depth > 0


@means("flat_map", takes=is_decoded, fn=[user.twice, user.twice_later], ordered=ORDERED)
def flat_map(samples, line, fn, ordered=True):
    if line.world > 1 or (line.slots and not is_batched(line)):
        raise Refusal("ranks or slots would fall out of step")
    keep_order(line, ordered)
    line.has_length, line.slots = False, None
    for sample in samples:
        if sample.members and fn is not user.real_clips:
            raise Senseless("the copies of a batch are items of their own")
        items = list(AT_ONCE.get(fn, fn)(sample.value))
        if not sample.real and not items:
            raise Senseless("it shows no form for the padding")
        if not sample.real and is_clip(sample):  # one place of padding stays, and still says that its video has ended
            items = [items[0].replace(last=sample.value.last)]
        for number, item in enumerate(items if sample.real else items[:1]):
            place = [sample.place, len(line.before("flat_map")) + 1, number]
            child = sample.but(place=place, seed=f"{line.seed}/{place}", members=None)
            if sample.members:
                child = [member for member in sample.members if member.real][number].but(place=place, seed=child.seed)
            yield child.but(value=with_facts(item, child), last=item.last if isinstance(item, sf.Clip) else child.last)


@means("flat_map", takes=lambda sample: is_numbered(sample) and is_decoded(sample), fn=[user.up_to_three])
def flat_map_unevenly(samples, line, fn):
    return flat_map(samples, line, fn)


@means("flat_map", takes=is_clip, fn=[user.each_frame])
def flat_map_clips(samples, line, fn):
    return flat_map([each.but(value=with_twins(each.value, line)) for each in samples], line, fn)


@means("flat_map", takes=is_batch, fn=[user.real_clips])
def flat_map_batches(samples, line, fn):
    return flat_map(samples, line, fn)


def need_own_places(line):
    if line.before("map", fn=user.reverse_rows) or line.before("flat_map", fn=user.real_clips):
        raise Senseless("the user's function has moved clips between slots or videos")


@means("stateful", takes=lambda sample: is_clip(sample) or is_batch(sample), factory=[user.Counter])
def stateful(samples, line, factory):
    if not line.ordered:
        raise Refusal("it needs items in order")
    need_own_places(line)
    if any(sample.members for sample in samples):
        if any(member.members for sample in samples for member in sample.members):
            raise Senseless("batches of batches")
        samples = unbatch(samples, line)
    running = {}
    for sample in samples:
        (visit, function), own = running.get(sample.slot, (None, None)), (sample.visit, sample.value.video_id)
        if not sample.real or function is None or sample.value.first or own != visit:
            function = factory()
        if sample.real:
            running[sample.slot] = own, function
        yield sample.but(value=function(sample.value))


@means("window", takes=is_clip, weight=6, frames=[2, 3, 5], step=[1, 2])
def window(samples, line, frames, step=1):
    if line.world > 1 or not (line.ordered and line.consecutive) or line.before("window"):
        raise Refusal("it needs all the clips of each video, in order, once")
    if any(earlier.options.get("mode") == "three" for earlier in line.steps):
        raise Refusal("the views would be taken for clips that follow each other")
    need_own_places(line)
    drops = line.before("filter") or line.before("map", "stateful", "model", on_error="skip")
    if any(earlier.options["fn"] is not user.each_frame or drops for earlier in line.before("flat_map")):
        raise Senseless("the user's function decides what follows what")
    if line.before("map", fn=user.as_clip):
        raise Senseless("the clips no longer say where they are from")
    line.has_length, line.has_state, line.slots = False, False, None
    runs = {}
    for sample in samples:
        clip = sample.value
        if not sample.real:
            continue
        last, rows = runs.get(sample.slot, (None, []))
        if last is None or clip.first or sample.visit != last.visit or sample.turn > last.turn + 1:
            rows = []
        runs[sample.slot] = sample, rows
        for at in (real := np.flatnonzero(clip.valid)):
            rows.append((clip, at))
            if len(rows) >= frames and (len(rows) - frames) % step == 0:
                fields = "frames", "times", "indices", "valid"
                joined = {name: stack([getattr(old, name)[row] for old, row in rows[-frames:]]) for name in fields}
                extras = dict(clip.extras)
                for key in extras.keys() & {"original", *clip.pathways}:
                    if line.before("flat_map"):
                        raise Senseless("the originals and cameras are of other frames")
                    extras[key] = stack([old.extras[key][row] for old, row in rows[-frames:]])
                ends = {"first": len(rows) == frames, "last": clip.last and bool(at + step > real[-1])}
                yield sample.but(value=clip.replace(**joined, **ends, extras=extras), last=ends["last"])


def marked(sample):
    clip = sample.value
    return clip.replace(valid=clip.valid & False) if is_clip(sample) and not sample.real else clip


def in_form_of(sample, members):
    """Padding has the size of the real items of its batch, whatever that of the file which it stands for."""
    model = next((member for member in members if member.real), members[0]).value
    if sample.real:
        return sample
    if not is_clip(sample):
        raise Senseless("only in a batch of clips does padding take the size of its neighbours")
    return sample.but(value=model.replace(last=sample.value.last))


def plain_rows(members, line, pad):
    """Return the members of a batch of other things than clips, or none if there is no batch."""
    if line.slots and not is_batched(line):
        if pad is None:
            raise Senseless("it needs pad=, which shows only in the items")
        kept = len(members)
    else:
        kept = int(line.world > 1 and not any(member.real for member in members))
    rows = [it.but(left_out=not it.real and at >= kept, own_padding=bool(pad)) for at, it in enumerate(members)]
    if any(row.members and not row.real and not row.left_out for row in rows):
        raise Senseless("the repeat may be a batch of any length")
    return () if all(row.left_out for row in rows) else tuple(rows)


@means("batch", takes=is_decoded, weight=4, size=[2, 3, 1, 4], drop_last=[True], pad=[user.all_ones])
def batch(samples, line, size, layout="BTHWC", drop_last=False, timeout_s=None, collate=None, pad=None):
    if line.slots and not is_batched(line) and (size not in (None, line.slots) or timeout_s):
        raise Refusal("after streams a batch is the slots")
    size = size or (None if is_batched(line) else line.slots)
    if size is None or (timeout_s and line.world > 1):
        raise Refusal("it needs a size, and ranks need equal numbers of batches")
    need_order(line)
    line.has_length &= timeout_s is None
    for start in range(0, len(samples) - (size - 1) * drop_last, size):
        members = samples[start : start + size]
        if any(row.left_out for member in members for row in member.members or ()):
            raise Senseless("batches of batches of different lengths")
        if not is_clips(members[0].value) and not (members := plain_rows(members, line, pad)):
            line.may_fall_short = True
            continue
        if line.before("model", key=CHOSEN) and not all(it.real for it in members):
            raise Senseless("padding may have a result or None, like any real clip")
        if not line.one_size and not collate:
            members = tuple(in_form_of(it, members) for it in members)
        value = (collate or stack)([marked(member) for member in members])
        if layout != "BTHWC":
            extras = value.extras | {key: arrange(value.extras[key], "BTHWC", layout) for key in value.pathways}
            value = value.replace(frames=arrange(value.frames, "BTHWC", layout), extras=extras, layout=layout)
        yield Sample(value, "", members[0].place, members=members)


@means("batch", takes=is_clip, size=[None, 2, 3], layout=["BTHWC", "BCTHW", "TBHWC"])
def batch_clips(samples, line, size, layout):
    return batch(samples, line, size, layout)


@means("batch", takes=is_decoded, size=[2, 3], timeout_s=[60], collate=[list])
def batch_otherwise(samples, line, size, timeout_s=None, collate=None):
    return batch(samples, line, size, timeout_s=timeout_s, collate=collate)


@means("unbatch", takes=lambda sample: sample.members is not None, weight=8)
def unbatch(samples, line):
    timed = [at for at, step in enumerate(line.steps[: line.at]) if "timeout_s" in step.options]
    if timed and any(step.name == "filter" for step in line.steps[timed[0] : line.at]):
        raise Senseless("what a filter keeps depends on where timed batches end, and so on where a run resumes")
    if line.rows_skipped and sum(step.options.get("on_error") == "skip" for step in line.steps[: line.at]) > 1:
        raise Senseless("where an earlier stage leaves holes, the place of a skipped row may come back as padding")
    for sample in samples:
        for member, row in zip(sample.members, split(sample.value, len(sample.members)), strict=True):
            if isinstance(row, sf.Clip) and not member.real:  # to show its form, it must pass for real again
                row = row.replace(valid=row.valid | True)
            if member.members and not member.real and not isinstance(row, sf.Batch):
                if len({len(other.members) for each in samples for other in each.members}) > 1:
                    raise Senseless("padding may have as many rows as any real batch")
                member = member.but(members=tuple(each.but(left_out=False) for each in member.members))
            yield member.but(value=row, left_out=False, own_padding=False)


@means("to_device", takes=is_decoded, device=["cpu"])
def to_device(samples, line, device):
    for sample in samples:
        yield sample.but(
            value=with_arrays(
                sample.value, lambda array: torch.as_tensor(array.copy() if isinstance(array, np.ndarray) else array)
            )
        )


def is_unscaled(sample):
    return is_array(sample.frames) and sample.frames.ndim >= 3 and "uint" in str(sample.frames.dtype)


@means("normalize", takes=is_unscaled, mean=[0.5, (0.4, 0.5, 0.6)], std=[0.5], dtype=[None, torch.float64])
def normalize(samples, line, mean=0.0, std=1.0, dtype=None):
    def scaled(frames, layout):
        if np.size(mean) not in (1, frames.shape[axis := layout.index("C") - len(layout)]):
            raise Senseless("another number of channels")
        white = np.iinfo(np.asarray(frames).dtype).max
        result = np.float32((np.asarray(frames) / white - np.reshape(mean, (-1,) + (1,) * (-1 - axis))) / std)
        return result if isinstance(frames, np.ndarray) and not dtype else torch.from_numpy(result).to(dtype)

    for sample in samples:
        item = sample.value
        layout = item.layout if isinstance(item, sf.Batch) else "C"
        if is_array(item):
            yield sample.but(value=scaled(item, layout))
        else:
            axis = layout.index("C") - len(layout)
            pathways = {key: item.extras[key] for key in pathways_of(item)}
            pathways = {
                key: scaled(own, layout) for key, own in pathways.items() if not is_depth(own, item.frames, axis)
            }
            yield sample.but(value=item.replace(frames=scaled(item.frames, layout), extras=item.extras | pathways))


@means("pathway", takes=is_batch, key=["slow"], stride=[2])
def pathway(samples, line, key, stride):
    if line.before("pathway"):
        raise Senseless("the key is taken")
    for sample in samples:
        item = sample.value
        thinned = arrange(arrange(item.frames, item.layout, "TBHWC")[::stride], "TBHWC", item.layout)
        yield sample.but(value=item.replace(extras=item.extras | {key: thinned}, pathways=(*item.pathways, key)))


@means(
    "model",
    takes=lambda sample: is_clip(sample) or (is_batch(sample) and sample.value.layout[0] == "B"),
    module=[user.brightness],
    key=["result", "score"],
)
def model(samples, line, module, key="result"):
    for sample in samples:
        item = sample.value
        result = module(torch.from_numpy(np.asarray(item.frames).copy()))
        yield sample.but(value=item.replace(extras=item.extras | {key: result}))


@means(
    "write",
    takes=lambda sample: is_unscaled(sample) and (is_picture(sample) or is_batch(sample)),
    target=[NewTarget()],
    fps=[10],
    segment_s=[0.3],
    color=["bgr"],
    options=[{"preset": "ultrafast"}],
)
def write(samples, line, target, fps, **encoding):
    """It passes its items on. tests/write reads what it wrote."""
    if not line.ordered or any(sample.members for sample in samples):
        raise Refusal("it takes one clip at a time, in order")
    if any("audio" in step.options for step in line.steps):
        raise Senseless  # sound can't follow new times, unless a function of the user's has dropped it
    line.has_state = False
    return samples
