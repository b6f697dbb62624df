"""What a chain of clips promises when a job starts again: on other ranks, on a changed dataset, or by whole videos.

Each check takes the start of a chain that has been found right, and holds it to its own unbroken epoch.
"""

import contextlib
import json
import random
import shutil
import tempfile
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path

import pytest

import streamflow as sf
from tests.chains.chain import Step
from tests.chains.inputs import IMAGES, LENGTHS, path_of

ONE_FOR_ONE = ("decode", "resize", "crop", "flip")
OF_THE_LISTING = ("root", "columns", "where", "weights", "encoding")


def check_restarts(case, pool, only=None):
    """Return whether the chain starts in a way that these checks can take."""
    source, *later = case.chain.steps
    steps = source, *takewhile(lambda step: step.name in ONE_FOR_ONE, later)
    if "videos" not in source.options or len(steps) == 1 or source.options.get("sampling") == "given":
        return False
    chance = random.Random(repr(case))
    job = Job(replace(case.chain, steps=steps), case.way, pool, case.epoch)
    try:
        job.start(0, 1, 2).explain()
    except sf.UsageError:  # what followed made it possible
        return False
    (only or chance.choice([check_other_ranks, check_changed_dataset, check_whole_videos]))(job, chance)
    return True


@dataclass(frozen=True)
class Job:
    chain: object
    way: object
    pool: object
    epoch: int

    @property
    def source(self):
        return self.chain.steps[0]

    def start(self, rank, ranks, size, state=None, then=None):
        loader = replace(self.chain, world=ranks).build(rank, self.way, self.pool)
        loader |= then or sf.batch(self.source.options.get("slots", size), collate=list)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        loader.set_epoch(self.epoch)
        return loader

    def read(self, ranks, size, state=None, steps=None):
        """Return the real clips that all ranks get in so many steps, and the state of one of them."""
        clips, counts = [], set()
        for rank in range(ranks):
            loader = self.start(rank, ranks, size, state)
            with contextlib.closing(iter(loader)) as batches:
                counts.add(len(taken := list(islice(batches, steps))))
                clips += [clip for batch in taken for clip in batch if clip.valid.any()]
            saved = loader.state_dict()
        assert len(counts) == 1, f"ranks fall out of step: {counts} batches"
        return clips, saved


def in_full(clips):
    return Counter((clip.video_id, *clip.indices.tolist(), zlib.crc32(clip.frames.tobytes())) for clip in clips)


def check_other_ranks(job, chance):
    """Through any changes of ranks and batch size, each clip comes once, with the same pixels."""
    if job.source.name == "streams" or job.source.options.get("shard_by") == "video":
        first = job.start(0, 1, 2)
        if len(list(islice(job.start(0, 1, 2), 2))) == 2:  # after the last batch, other ranks take the next epoch
            next(iter(first))
            with pytest.raises(sf.UsageError):
                next(iter(job.start(0, 2, 2, first.state_dict())))
        return
    got, state, history = [], None, []
    for steps in (chance.randint(1, 2), chance.randint(0, 2), None):
        history.append((ranks := chance.randint(1, 3), size := chance.randint(2, 3), steps))
        clips, state = job.read(ranks, size, state, steps)
        got += clips
        if state["epoch"] != job.epoch:
            break
    assert in_full(got) == in_full(job.read(1, 2)[0]), f"with ranks, batch sizes and steps of {history}"


@dataclass(frozen=True)
class Copies:
    paths: tuple[str, ...]

    def make(self, options):
        return list(self.paths)


def check_changed_dataset(job, chance):
    """The videos that stayed give exactly their clips that were left, or the state is refused with the file's name."""
    names = [name for name in job.source.options["videos"].names if name != IMAGES] + ["twelve", "nine", "tall"]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{at}.mp4") for at in range(len(names))]
        for name, path in zip(names, paths, strict=True):
            shutil.copy(path_of(name), path) if name in LENGTHS else path.touch()
        source, decode, *later = job.chain.steps
        options = {key: value for key, value in source.options.items() if key not in OF_THE_LISTING}
        source = Step(source.meaning, options | {"videos": Copies(tuple(map(str, paths)))})
        decode = Step(decode.meaning, decode.options | {"on_error": "skip"})
        job = replace(job, chain=replace(job.chain, steps=(source, decode, *later)))
        ranks = 1 if options.get("shard_by") == "video" else job.chain.world
        whole = job.read(ranks, 2)[0]
        got, state = job.read(ranks, 2, steps=chance.randint(1, 4))
        if state["epoch"] != job.epoch:
            return
        changed = chance.choice([chance.randrange(len(paths)), *(clip.video_id for clip in got)])
        paths[changed].unlink()
        if other := chance.choice([None, "two", "nine", "tall"]):
            shutil.copy(path_of(other), paths[changed])
        try:
            got += job.read(ranks, 2, state)[0]
        except sf.UsageError as refusal:
            assert "the dataset has changed" in str(refusal) and str(paths[changed]) in str(refusal)
            return
    got, whole = (in_full(clip for clip in clips if clip.video_id != changed) for clips in (got, whole))
    assert got == whole, f"after video {changed} of {names} became {other}, from {state}"


def check_whole_videos(job, chance):
    """Through a stop and a change of ranks, each video whose clips are all real is done once, with all of them."""
    if job.source.name == "streams" or job.source.options.get("weights"):
        with pytest.raises(sf.UsageError):
            job.start(0, 1, 2, then=sf.whole_videos()).explain()
        return
    by_video = defaultdict(list)
    for batch in job.start(0, 1, 1):
        by_video[batch[0].video_id] += batch
    wanted = {number: in_full(clips) for number, clips in by_video.items() if all(clip.valid.any() for clip in clips)}
    got, names = {}, job.source.options["videos"].names
    with tempfile.TemporaryDirectory() as done:
        for most in (2, None):
            for rank in range(ranks := chance.randint(1, 3)):
                loader = job.start(rank, ranks, 2, then=sf.batch(2, collate=list) | sf.whole_videos(done))
                with contextlib.closing(iter(loader)) as videos:
                    for count, video in enumerate(videos, 1):
                        if count == most:  # it dies before the result is saved
                            break
                        assert video.video_id not in got, "a video came again after it was done"
                        got[video.video_id] = in_full(video.clips)
    if len(set(names)) < len(names):  # rows that are alike are done together
        wanted = {number: clips for number, clips in wanted.items() if number in got}
    assert got == wanted
