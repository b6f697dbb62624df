"""What each source means: the whole epoch, and then a rank's part of it."""

import math
import random
from itertools import pairwise
from pathlib import Path

from hypothesis import strategies as st

from tests.chains.chain import means
from tests.chains.inputs import GOP, HOLDERS, ITEM_KINDS, LENGTHS, RATE, UNREADABLE, Items, Videos
from tests.chains.samples import Refusal, Request, Sample, Senseless, shuffled

NAMES = st.lists(st.sampled_from([*list(LENGTHS)[:-1] * 3, *UNREADABLE * 2, "long"]), min_size=1, max_size=4)
VIDEOS = st.builds(Videos, NAMES.map(tuple), st.sampled_from([True, True, False]), st.sampled_from([0, 0, 1]))
ITEMS = st.builds(Items, st.sampled_from(list(ITEM_KINDS)), st.integers(2, 11), st.sampled_from(list(HOLDERS)))

PACE = {"frames": [2, 1, 3, 4], "stride": [1, 2], "fps": [None, None, None, 4, 20]}
ORDER = {"shuffle": [False, True], "seed": [0, 7]}
WHEN_SHORT = ["pad", "repeat", "loop", "error"]
RULES = ["random", "spaced", "uniform", "keyframe", "segments"]


def shown(name, start, fps):
    """Return the frame at each position from frame `start` on: every frame, or the one on screen at each tick."""
    count = LENGTHS.get(name, 0) - start
    if fps is None:
        return list(range(start, start + count))
    return [start + tick * RATE // fps for tick in range(math.ceil(count * fps / RATE))]


def request(name, numbers, frames, when_short="pad", **facts):
    if not numbers or (len(numbers) < frames and when_short == "error"):
        return Request(None, [0] * frames, frames, **facts)
    filler = {"repeat": numbers[-1:], "loop": numbers}.get(when_short, [-1])
    return Request(name, (numbers + filler * frames)[:frames], len(numbers), **facts)


def pick(name, start, number, seed, *, frames, sampling, stride=1, fps=None, clips_per_video=1):
    """Return the frames of a video's clip `number`, under any sampling but "sequential"."""
    if sampling in ("uniform", "segments") and (stride != 1 or fps):
        raise Refusal("it takes no stride or fps")
    every = shown(name, start, None)
    if sampling == "segments" and len(every) >= frames:
        chance, edges = random.Random(seed), [part * len(every) // frames for part in range(frames + 1)]
        return [every[first + int(chance.random() * (end - first))] for first, end in pairwise(edges)]
    if sampling in ("uniform", "segments"):
        shares = [(part + (number + 0.5) / clips_per_video) / frames for part in range(frames)]
        return every if len(every) < frames else [every[int(share * len(every))] for share in shares]
    starts = [first for first in every if len(shown(name, first, fps)[::stride]) >= frames]
    if sampling == "keyframe":
        starts = [first for first in starts if first % GOP == 0]
    starts = starts or [start]
    if sampling == "spaced":
        at = int((number / (clips_per_video - 1) if clips_per_video > 1 else 0.5) * (len(starts) - 1))
    else:
        at = int(random.Random(seed).random() * len(starts))
    return shown(name, starts[at], fps)[::stride][:frames]


def own_part(samples, line, *, in_turn=False):
    """Yield a rank's run of the samples, or every `world`th, and then padding up to the others' number."""
    each, extra = divmod(len(samples), line.world)
    first = line.rank * each + min(line.rank, extra)
    own = samples[line.rank :: line.world] if in_turn else samples[first : first + each + (line.rank < extra)]
    yield from own
    if len(own) < each + bool(extra):
        yield samples[0].as_padding()


def begin(line, seed, videos=None, stride=1, fps=None):
    if stride != 1 and fps:
        raise Refusal("stride or fps, not both")
    if videos and not any(name in LENGTHS for name in videos.names):
        raise Senseless("with no video that can be read, padding has no form")
    line.seed = f"{seed}/{line.epoch}"


def clips(line, videos, requests_of, *, shuffle=False, group_size=8, seed=0, **pace):
    begin(line, seed, videos, **pace)
    views = range(3) if any(step.options.get("mode") == "three" for step in line.steps) else [None]
    order = list(enumerate(videos.names))
    order = shuffled(order, line.seed) if shuffle else order
    samples = []
    for first in range(0, len(order), group_size):
        group, members = order[first : first + group_size], []
        for video_id, name in group:
            facts = {"video_id": video_id, "label": video_id if videos.labelled else None}
            members += enumerate(requests_of(name, f"{line.seed}/{video_id}", facts))
        if shuffle and len(members) > len(group):
            members = shuffled(members, f"{line.seed}/group/{first}")
        for number, asked in members:
            for view in views:
                visit = None if shuffle else asked.video_id
                own_seed = f"{line.seed}/{asked.video_id}/{number}"
                samples.append(Sample(asked, own_seed, len(samples), view=view, visit=visit, turn=number))
    return own_part(samples, line)


@means(
    "clips",
    videos=VIDEOS,
    **PACE,
    step=[None, 1, 5],
    tail=["pad", "drop"],
    when_short=WHEN_SHORT,
    **ORDER,
    group_size=[2],
)
def every_clip(line, videos, frames, stride=1, fps=None, step=None, tail="pad", when_short="pad", **order):
    step = step or frames * stride
    line.consecutive = step == frames * stride and not order.get("shuffle")

    def requests_of(name, seed, facts):
        positions = shown(name, videos.start_frame, fps)
        for start in range(0, max(1, len(positions)), step):
            numbers = positions[start::stride][:frames]
            if start and len(numbers) < frames and tail == "drop":
                return
            filling = "pad" if start and when_short == "error" else when_short
            yield request(name, numbers, frames, filling, first=not start, **facts)
            if start + (frames - 1) * stride + 1 >= len(positions):
                return

    yield from clips(line, videos, requests_of, stride=stride, fps=fps, **order)


@means(
    "clips",
    videos=VIDEOS,
    **PACE,
    sampling=RULES,
    clips_per_video=[2, 3],
    when_short=WHEN_SHORT,
    **ORDER,
    group_size=[2],
)
def some_clips(line, videos, frames, sampling, stride=1, fps=None, clips_per_video=1, when_short="pad", **order):
    rule = {"frames": frames, "sampling": sampling, "stride": stride, "fps": fps, "clips_per_video": clips_per_video}

    def requests_of(name, seed, facts):
        for number in range(clips_per_video):
            numbers = pick(name, videos.start_frame, number, f"{seed}/{number}", **rule)
            yield request(name, numbers, frames, when_short, **facts)

    yield from clips(line, videos, requests_of, stride=stride, fps=fps, **order)


@means(
    "streams", videos=VIDEOS, slots=[2, 1, 3], **PACE, start_frame=[1], random_start=[True], max_frames=[3, 4], **ORDER
)
def streams(
    line,
    videos,
    slots,
    frames,
    stride=1,
    fps=None,
    start_frame=0,
    random_start=False,
    max_frames=None,
    shuffle=False,
    seed=0,
):
    begin(line, seed, videos, stride, fps)
    line.slots, line.consecutive = slots, True
    order = list(enumerate(videos.names))
    lanes = [[] for _ in range(slots * line.world)]
    for video_id, name in shuffled(order, line.seed) if shuffle else order:
        positions, own_seed = shown(name, videos.start_frame + start_frame, fps), f"{line.seed}/{video_id}"
        spare = max(0, len(positions) - ((max_frames or frames) - 1) * stride - 1) if random_start else 0
        numbers = positions[int(random.Random(own_seed).random() * (spare + 1)) :: stride][:max_frames]
        lane = min(lanes, key=len)
        for turn, start in enumerate(range(0, max(1, len(numbers)), frames)):
            facts = {"video_id": video_id, "label": video_id if videos.labelled else None, "first": not turn}
            asked = request(name, numbers[start : start + frames], frames, **facts)
            lane.append(Sample(asked, own_seed, visit=video_id, turn=turn))
    if not any(sample.value.video for lane in lanes for sample in lane):
        raise Senseless("no video is long enough")
    for step in range(max(map(len, lanes))):
        for slot, lane in enumerate(lanes[line.rank :: line.world]):
            sample = lane[step] if step < len(lane) else lanes[0][0].as_padding()
            yield sample.but(slot=slot, place=step * slots + slot)


@means("source", items=ITEMS, weight=2, **ORDER)
def source(line, items, shuffle=False, seed=0):
    streamed = items.holder.endswith("Stream")
    if (shuffle and streamed) or (line.world > 1 and items.holder == "AsyncStream"):
        raise Refusal("it can only be read from its start, or by one rank")
    begin(line, seed)
    line.has_length, line.consecutive = not streamed, True
    values = shuffled(items.values(), line.seed) if shuffle else items.values()
    samples = [Sample(value, f"{line.seed}/{place}", place) for place, value in enumerate(values)]
    yield from own_part(samples, line, in_turn=streamed)


def is_path(sample):
    return isinstance(sample.value, str)


@means("clips", takes=is_path, weight=4, frames=[2, 3], sampling=RULES, seed=[7])
def clip_of_each(samples, line, frames, sampling, seed=0):
    line.seed, line.consecutive = f"{seed}/{line.seed}", False
    for sample in samples:
        name, own_seed = Path(sample.value).stem, f"{line.seed}/{sample.place}"
        numbers = pick(name, 0, 0, own_seed, frames=frames, sampling=sampling)
        yield sample.but(value=request(name, numbers, frames), seed=own_seed)
