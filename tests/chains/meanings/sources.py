"""What each source means: the whole epoch, and then a rank's part of it."""

import dataclasses
import math
import random
from itertools import pairwise, takewhile
from pathlib import Path

from hypothesis import strategies as st

from tests.chains.chain import means
from tests.chains.inputs import HOLDERS, ITEM_KINDS, LENGTHS, Items, gop_of, rate_of, size_of
from tests.chains.meanings.datasets import CHOICE, VIDEOS, WEIGHTS, drawn, rows_of, shares_of
from tests.chains.samples import Refusal, Request, Sample, Senseless, shuffled

ITEMS = st.builds(Items, st.sampled_from(list(ITEM_KINDS)), st.integers(2, 11), st.sampled_from(list(HOLDERS)))

PACE = {"frames": [2, 1, 3, 4], "stride": [1, 2], "fps": [None, None, None, 4, 20]}
ORDER = {"shuffle": [False, True], "seed": [0, 7]}
EPOCH = {"videos": VIDEOS, **CHOICE, **ORDER, "weights": WEIGHTS, "shard_by": ["clip", "video"]}
WHEN_SHORT = ["pad", "repeat", "loop", "error"]
RULES = ["random", "spaced", "uniform", "keyframe", "segments"]


def shown(name, start, fps):
    """Return the frame at each position from frame `start` on: every frame, or the one on screen at each tick."""
    count = LENGTHS.get(name, 0) - start
    if fps is None:
        return list(range(start, start + count))
    return [start + tick * rate_of(name) // fps for tick in range(math.ceil(count * fps / rate_of(name)))]


def request(name, numbers, frames, when_short="repeat", **facts):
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
        starts = [first for first in starts if first % gop_of(name) == 0]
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
        yield samples[0].as_filler()


def begin(line, seed, stride=1, fps=None):
    if stride != 1 and fps:
        raise Refusal("stride or fps, not both")
    line.seed = f"{seed}/{line.epoch}"


def dataset_of(line):
    rows = rows_of(line)
    line.one_size = all(size_of(row.video) == size_of(None) for row in rows)
    return rows


def bucket_of(size, buckets):
    return min(buckets, key=lambda bucket: round(abs(math.log(bucket[0] / bucket[1] * size[1] / size[0])), 9))


def bucketed_batch(line):
    """Return the sizes and the options of the batch, if the source must put the clips of a bucket together."""
    before = list(takewhile(lambda step: step.name != "batch", line.steps))
    sizing = [step.options for step in before if step.name in ("resize", "crop")]
    source, by_size = line.steps[0], any("buckets" in options for options in sizing) and "height" not in sizing[-1]
    if len(before) == len(line.steps) or not (by_size or "lengths" in source.options):
        return None
    if (batch := line.steps[len(before)].options)["size"] == 1:
        return None
    if source.name != "clips" or not batch["size"] or "timeout_s" in batch or (by_size and "buckets" not in sizing[0]):
        raise Refusal("only clips() can plan whole batches, and only by the videos' own shapes")
    if any(step.name in ("filter", "flat_map", "window") or not step.options.get("ordered", True) for step in before):
        raise Refusal("clips would move into the batch of another bucket")
    return sizing[0]["buckets"] if by_size else [(1, 1)], batch


def in_buckets(samples, line, buckets, batch, by_video, drawable):
    """A batch goes out once it is full, and ranks take batches in turn. `drawable` has a clip of each weighed row."""

    def bucket(asked):
        by_length = len(asked.numbers) if "lengths" in line.steps[0].options else 0
        return bucket_of(asked.size, buckets) if asked.size else buckets[0], by_length

    if by_video and line.world > 1:
        raise Refusal("the batches that hold a video would go to several ranks")
    size, filling, batches = batch["size"], {}, []
    for sample in samples:
        filling.setdefault(own := bucket(sample.value), []).append(sample)
        if len(filling[own]) == size:
            batches.append(filling.pop(own))
    batches += [] if batch.get("drop_last") else filling.values()
    if drawable:  # every epoch has as many batches as the least, or the most, that a draw could need
        spare = len(set(map(bucket, drawable))) * (size - 1)
        if batch.get("drop_last"):
            del batches[max(0, math.ceil((len(samples) - spare) / size)) :]
        while not batch.get("drop_last") and len(batches) < min(len(samples), (len(samples) + spare) // size):
            at = max(range(len(batches)), key=lambda at: (len(batches[at]), at))
            half = len(batches[at]) // 2
            batches[at : at + 1] = batches[at][:half], batches[at][half:]
    batches += [[]] * (-len(batches) % line.world)
    for members in batches[line.rank :: line.world]:
        yield from members + [samples[0].as_filler()] * (size - len(members))


def clips(
    line, requests_of, *, shuffle=False, group_size=8, seed=0, weights=None, shard_by="clip", stride=1, fps=None, **rows
):
    """`requests_of(row, seed_of)` yields a row's clips, given the seed of each by its number."""
    begin(line, seed, stride, fps)
    if weights and shard_by == "video":
        raise Refusal("a video would come several times, or never")
    views = range(3) if any(step.options.get("mode") == "three" for step in line.steps) else [None]

    def requests(row, suffix=""):
        return list(requests_of(row, lambda number: f"{line.seed}/{row.facts['video_id']}/{number}{suffix}"))

    def samples_of(order):
        count = 0
        for first in range(0, len(order), group_size):
            group = list(enumerate(order))[first : first + group_size]
            members = [(visit, row, *each) for visit, row in group for each in enumerate(requests(row))]
            if shuffle and shard_by == "clip" and len(members) > len(group):
                members = shuffled(members, f"{line.seed}/group/{first}")
            for at, (visit, row, number, asked) in enumerate(members):
                suffix = f"/{count // len(views)}" if weights else ""  # a row that comes again gives other clips
                asked = requests(row, suffix)[number] if weights else asked
                own_seed = f"{line.seed}/{asked.video_id}/{number}{suffix}"
                for view in views:
                    last = view == views[-1] and all(later[0] != visit for later in members[at + 1 :])
                    own = dataclasses.replace(asked, last=last, size=row.video and size_of(row.video))
                    yield Sample(own, own_seed, count, view=view, visit=None if shuffle else visit, turn=number)
                    count += 1

    order, options = dataset_of(line), line.steps[0].options
    drawable = []
    if weights and order and ("lengths" in options or "sampling" in options):
        weighed = [row for row, share in zip(order, shares_of(order, weights), strict=True) if share]
        drawable = [dataclasses.replace(requests(row)[0], size=row.video and size_of(row.video)) for row in weighed]
    order = drawn(order, weights, line.seed, shuffle) if weights else shuffled(order, line.seed) if shuffle else order
    samples = list(samples_of(order))
    if bucketed := bucketed_batch(line):
        line.consecutive = False
        own = in_buckets(samples, line, *bucketed, shard_by == "video", drawable)
        return [sample if sample.real else sample.but(place=place) for place, sample in enumerate(own)]
    if shard_by == "clip":
        return own_part(samples, line)
    hands, loads = [[] for _ in range(line.world)], [0] * line.world
    for row in order:
        hands[rank := loads.index(min(loads))].append(row)
        loads[rank] += len(requests(row)) * len(views)
    return [*samples_of(hands[line.rank]), *(samples[0].as_filler() for _ in range(max(loads) - loads[line.rank]))]


@means("clips", **EPOCH, **PACE, step=[None, 1, 5], tail=["pad", "drop"], when_short=WHEN_SHORT, group_size=[2])
def every_clip(line, videos, frames, stride=1, fps=None, step=None, tail="pad", when_short="repeat", **epoch):
    step = step or frames * stride
    line.consecutive = step == frames * stride and not epoch.get("shuffle")

    def requests_of(row, seed_of):
        positions = shown(row.video, row.start, fps)
        for start in range(0, max(1, len(positions)), step):
            numbers = positions[start::stride][:frames]
            if start and len(numbers) < frames and tail == "drop":
                return
            filling = "pad" if start and when_short == "error" else when_short
            yield request(row.video, numbers, frames, filling, first=not start, **row.facts)
            if start + (frames - 1) * stride + 1 >= len(positions):
                return

    return clips(line, requests_of, stride=stride, fps=fps, **epoch)


@means("clips", **EPOCH, **PACE, sampling=RULES, clips_per_video=[2, 3], when_short=WHEN_SHORT, group_size=[2])
def some_clips(line, videos, frames, sampling, stride=1, fps=None, clips_per_video=1, when_short="repeat", **epoch):
    rule = {"frames": frames, "sampling": sampling, "stride": stride, "fps": fps, "clips_per_video": clips_per_video}
    pick(None, 0, 0, "", **rule)  # it may refuse these, even if no row is left

    def requests_of(row, seed_of):
        for number in range(clips_per_video):
            numbers = pick(row.video, row.start, number, seed_of(number), **rule)
            yield request(row.video, numbers, frames, when_short, **row.facts)

    return clips(line, requests_of, stride=stride, fps=fps, **epoch)


@means("clips", **EPOCH, lengths=[(2, 5), (1, 3, 9)], stride=PACE["stride"], fps=PACE["fps"], sampling=RULES)
def clips_by_length(line, videos, lengths, sampling="sequential", stride=1, fps=None, **epoch):
    pace = {"sampling": sampling, "stride": stride, "fps": fps}
    pick(None, 0, 0, "", frames=1, **pace)
    line.consecutive = False

    def requests_of(row, seed_of):
        positions = shown(row.video, row.start, fps)[::stride]
        frames = max((length for length in lengths if length <= len(positions)), default=lengths[0])
        if sampling != "sequential":
            positions = pick(row.video, row.start, 0, seed_of(0), frames=frames, **pace)
        yield request(row.video, positions[:frames], frames, **row.facts)

    samples = clips(line, requests_of, stride=stride, fps=fps, **epoch)
    line.one_size = False
    return samples


@means(
    "streams",
    videos=VIDEOS,
    slots=[2, 1, 3],
    **PACE,
    start_frame=[1],
    random_start=[True],
    max_frames=[3, 4],
    **ORDER,
    **CHOICE,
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
    **choice,
):
    begin(line, seed, stride, fps)
    bucketed_batch(line)
    line.slots, line.consecutive = slots, True
    order = dataset_of(line)
    lanes = [[] for _ in range(slots * line.world)]
    for row in shuffled(order, line.seed) if shuffle else order:
        video_id = row.facts["video_id"]
        positions, own_seed = shown(row.video, row.start + start_frame, fps), f"{line.seed}/{video_id}"
        spare = max(0, len(positions) - ((max_frames or frames) - 1) * stride - 1) if random_start else 0
        numbers = positions[int(random.Random(own_seed).random() * (spare + 1)) :: stride][:max_frames]
        lane = min(lanes, key=len)
        for turn, start in enumerate(range(0, max(1, len(numbers)), frames)):
            ends = {"first": not turn, "last": start + frames >= len(numbers)}
            asked = request(row.video, numbers[start : start + frames], frames, **ends, **row.facts)
            lane.append(Sample(asked, own_seed, visit=video_id, turn=turn))
    if not any(sample.value.video for lane in lanes for sample in lane):
        raise Senseless("no video is long enough")
    for step in range(max(map(len, lanes))):
        for slot, lane in enumerate(lanes[line.rank :: line.world]):
            sample = lane[step] if step < len(lane) else lanes[0][0].as_filler()
            yield sample.but(slot=slot, place=step * slots + slot)


@means("source", items=ITEMS, weight=2, **ORDER)
def source(line, items, shuffle=False, seed=0):
    streamed = items.holder.endswith("Stream")
    if (shuffle and streamed) or (line.world > 1 and items.holder == "AsyncStream"):
        raise Refusal("it can only be read from its start, or by one rank")
    begin(line, seed)
    bucketed_batch(line)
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
        yield sample.but(value=request(name, numbers, frames, path=sample.value), seed=own_seed)
