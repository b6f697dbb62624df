"""`on_error="skip"` on the user's stages, and `model(when=)`."""

import asyncio
import logging

import numpy as np
import pytest
import torch

import streamflow as sf
from streamflow.stages.user import skipping
from tests.footage import frame_numbers
from tests.user.functions import dies_on_two, thirds_fail

pytestmark = pytest.mark.usefixtures("no_leaks")

STARTS = [0, 4, 100, 104, 108, 200, 204, 208, 212]  # of the clips of four frames
BAD = (0, 104)


def starts(frames):
    return frame_numbers(np.asarray(frames)[:, 0])


def picky(item):
    """Spoils its input, and only then looks whether it is of a bad frame."""
    numbers = starts(item.frames if isinstance(item, sf.Batch) else item.frames[None])
    item.frames[...] = 255 - item.frames
    item.frames = 255 - item.frames
    if set(numbers) & set(BAD):
        raise ValueError("a bad frame")
    return item


async def picky_async(item):
    await asyncio.sleep(0)
    return picky(item)


def picky_model(frames):
    if set(starts(frames)) & set(BAD):
        raise ValueError("a bad frame")
    return torch.tensor(starts(frames))


def shown(clips):
    return [frame_numbers(clip.frames)[0] if clip.valid.any() else None for clip in clips]


def expected(numbers=STARTS):
    return [None if number in BAD else number for number in numbers]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "inline", "process"])
def test_a_plain_item_is_left_out_and_counted(executor):
    with sf.source(range(7)) | sf.map(thirds_fail, 2, executor, on_error="skip") as pipeline:
        assert list(pipeline) == [1, 2, 4, 5]
        stage = pipeline.stats()["map"]
        assert (stage.items, stage.skips, stage.errors) == (4, 3, 0)
        with pytest.raises(TypeError, match="'map' may skip items"):
            len(pipeline)


@pytest.mark.slow
def test_an_item_that_kills_its_process_is_skipped_and_a_function_that_cannot_travel_is_not():
    with sf.source(range(4)) | sf.map(dies_on_two, executor="process", on_error="skip") as pipeline:
        assert list(pipeline) == [0, 1, 3]
    with pytest.raises(sf.UsageError, match="can't be pickled"):
        list(sf.source(range(4)) | sf.map(lambda number: number, executor="process", on_error="skip"))


LINES = {
    "map": lambda: sf.map(picky, on_error="skip", name="user"),
    "async map": lambda: sf.map(picky_async, on_error="skip", name="user"),
    "stateful": lambda: sf.stateful(lambda: picky, on_error="skip", name="user"),
    "map of batches": lambda: sf.batch(4) | sf.map(picky, on_error="skip", name="user") | sf.unbatch(),
    "async map of batches": lambda: sf.batch(4) | sf.map(picky_async, on_error="skip", name="user") | sf.unbatch(),
    "model": lambda: sf.batch(4) | sf.model(picky_model, on_error="skip", name="user") | sf.unbatch(),
    "model of one": lambda: sf.batch(1) | sf.model(picky_model, on_error="skip", name="user") | sf.unbatch(),
}


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
def test_a_datasets_clip_becomes_padding_so_that_len_and_resuming_hold(videos, line):
    def build():
        return sf.clips(videos, 4) | sf.decode() | LINES[line]()

    pipeline, states, clips = build(), [], []
    for clip in pipeline:
        clips.append(clip)
        states.append(pipeline.state_dict())
    assert shown(clips) == expected() and len(pipeline) == len(STARTS)
    assert (pipeline.stats()["user"].skips, pipeline.stats()["user"].errors) == (2, 0)
    for at in (0, 2, 3):
        (resumed := build()).load_state_dict(states[at])
        assert shown(resumed) == expected()[at + 1 :]


@pytest.mark.parametrize("items", [["good", "bad"], ["bad", "good"]])
def test_a_rank_repeats_a_real_item_in_the_place_of_a_skipped_one(items):
    pipeline = sf.source(items * 2, shard=(0, 2)) | sf.map(lambda item: {"good": 1.5}[item], on_error="skip")
    assert list(pipeline) == [1.5, 1.5]
    assert (pipeline.stats()["map"].skips, pipeline.stats()["map"].repeats) == (1, 1)


def test_ranks_stay_in_step(videos):
    def rank(number):
        stages = sf.decode() | sf.batch(2) | sf.model(picky_model, on_error="skip")
        return sf.clips(videos, 4, shard=(number, 2)) | stages

    ranks = [list(rank(number)) for number in range(2)]
    assert [len(batches) for batches in ranks] == [len(rank(0))] * 2 == [3, 3]
    results = [int(result) for batches in ranks for batch in batches for result in batch.extras["result"]]
    valid = [bool(row.any()) for batches in ranks for batch in batches for row in batch.valid]
    assert [result for result, real in zip(results, valid, strict=True) if real] == list(filter(None, expected()))


def test_slots_keep_their_rows_and_learn_of_a_new_video_from_a_skipped_clip(videos):
    source = sf.streams(videos, 2, 4) | sf.decode() | sf.batch(layout="TBHWC")

    def check(batch):
        picky(batch.replace(frames=batch.frames.swapaxes(0, 1)[batch.valid[:, 0]]))
        return batch

    for plain, skipped in zip(list(source), source | sf.map(check, on_error="skip"), strict=True):
        assert shown(skipped.clips()) == expected(shown(plain.clips()))
        assert (skipped.paths, skipped.first.tolist()) == (plain.paths, plain.first.tolist())


def test_slots_keep_their_rows_in_a_plain_result(videos):
    def real_rows(batch):
        picky(batch.replace(frames=batch.frames[batch.valid[:, 0]]))
        return batch.valid[:, 0].tolist()

    source = sf.streams(videos, 2, 4) | sf.decode() | sf.batch()
    wanted = [[number is not None for number in expected(shown(batch.clips()))] for batch in source]
    assert list(source | sf.map(real_rows, on_error="skip")) == wanted


def test_rows_of_a_plain_batch_are_left_out_and_a_batch_that_fails_only_whole_is_skipped_whole():
    def invert(pair):
        numbers, names = pair
        return {"inverse": [1 / number for number in numbers.tolist()], "names": names}

    source = sf.source([(number, str(number)) for number in (1, 0, 2, 4)]) | sf.batch(3)
    assert list(source | sf.map(invert, on_error="skip")) == [
        {"inverse": [1, 0.5], "names": ["1", "2"]},
        {"inverse": [0.25], "names": ["4"]},
    ]
    lone = source | sf.map(lambda pair: pair[0].item(), on_error="skip")
    assert list(lone) == [4] and lone.stats()["map"].skips == 3


def test_a_skipped_clip_leaves_no_place_among_plain_results(videos):
    pipeline = sf.clips(videos, 4) | sf.decode() | sf.map(lambda clip: float(shown([picky(clip)])[0]), on_error="skip")
    assert list(pipeline) == [number for number in STARTS if number not in BAD]


@pytest.mark.parametrize("line", ["map", "stateful", "model"])
def test_a_cameras_frame_is_left_out(videos, line):
    pipeline = sf.live({"a": videos[0], "b": videos[1]}, when_full="block") | sf.decode() | LINES[line]()
    assert sorted(shown(pipeline)) == [*range(1, 8), *range(100, 104), *range(105, 112)]
    assert pipeline.stats()["user"].skips == 2


@pytest.mark.anyio
async def test_a_skipped_request_is_answered_with_none():
    stages = sf.batch(3, timeout_s=30) | sf.map(lambda rows: [6 // row for row in rows.tolist()], on_error="skip")
    async with stages.serve() as infer:
        assert await asyncio.gather(*map(infer, [2, 0, 3])) == [3, None, 2]
        assert await asyncio.gather(*map(infer, [0, 0, 0])) == [None] * 3


def test_each_kind_of_fault_is_logged_once_with_its_traceback_and_then_counted(caplog, monkeypatch):
    def fail(number):
        if number % 2:
            raise KeyError(number)
        raise OSError("rtsp://me:" + "secret@127.0.0.1/door")

    pipeline = sf.source(range(100)) | sf.map(fail, on_error="skip", name="reader")
    with caplog.at_level(logging.WARNING, "streamflow"):
        assert list(pipeline) == list(pipeline) == []
        first, second = caplog.messages
        assert "'reader' skipped item 0" in first and "in fail" in first and "***@127.0.0.1" in first
        assert "KeyError: 1" in second
        monkeypatch.setattr(skipping, "_QUIET_S", 0)
        list(pipeline)
    assert "99 more like it" in caplog.messages[2] and "me:secret" not in caplog.text


def test_the_model_sees_only_the_chosen_clips_and_each_keeps_its_own_result(videos):
    seen = []

    def numbers(frames):
        seen.append(starts(frames))
        return {"start": torch.tensor(seen[-1])}

    chosen = sf.model(numbers, when=lambda clip: clip.indices[0] == 4)
    clips = list(sf.clips(videos, 4) | sf.decode() | sf.batch(4) | chosen | sf.unbatch())
    assert seen == [[4, 104], [204]] and shown(clips) == STARTS
    results = [clip.extras["result"] and int(clip.extras["result"]["start"]) for clip in clips]
    assert results == [number if number % 100 == 4 else None for number in STARTS]


def test_when_works_on_single_clips_and_a_fault_in_it_is_confined(videos):
    single = sf.model(lambda frames: len(frames), when=lambda clip: clip.first)
    [batch] = sf.clips(videos[:2], 4) | sf.decode() | single | sf.batch(5)
    assert batch.extras["result"] == [4, None, 4, None, None]
    guarded = sf.model(
        lambda frames: starts(frames), when=lambda clip: len(picky_model(clip.frames[None])), on_error="skip"
    )
    clips = list(sf.clips(videos, 4) | sf.decode() | sf.batch(4) | guarded | sf.unbatch())
    assert [clip.extras["result"] if clip.valid.any() else None for clip in clips] == expected()


def test_wrong_options_are_refused():
    for make in (sf.map, sf.model, sf.stateful):
        with pytest.raises(sf.UsageError, match="on_error must be one of 'raise', 'skip'"):
            make(abs, on_error="ignore")
    with pytest.raises(sf.UsageError, match="when must be a plain function"):
        sf.model(abs, when=True)
