import numpy as np
import pytest

import streamflow as sf
from tests.footage import frame_numbers
from tests.live.watching import read, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


def sliding(start, frames, step):
    return [list(range(first, first + frames)) for first in range(start, start + 40 - frames + 1, step)]


def shrink():
    return sf.decode() | sf.resize(32, 48, keep_original=True)


@pytest.mark.parametrize("step", [3, 7])
def test_windows_are_the_same_wherever_the_stage_is_written(short, small, step):
    window, own = sf.window(5, step), sf.map(lambda clip: clip)
    results = []
    for stages in (window | shrink(), shrink() | window, shrink() | own | window):
        clips = sorted(sf.live({"a": short, "b": small}, realtime=False) | stages, key=lambda clip: clip.path)
        assert [frame_numbers(clip.frames) for clip in clips] == sliding(0, 5, step) + sliding(1000, 5, step)
        assert [clip.first for clip in clips] == [clip.indices[0] == 0 for clip in clips]
        assert all(frame_numbers(clip.extras["original"]) == frame_numbers(clip.frames) for clip in clips)
        results.append(np.array([clip.frames for clip in clips]))
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])


async def test_a_slow_consumer_misses_whole_windows(short):
    pipeline = sf.live({"a": short}) | shrink() | sf.window(4, 2) | sf.batch(1)
    async with pipeline.open() as batches:
        await read(batches, 1)
        await until(lambda: pipeline.status()["a"].state == "ended")
        assert [frame_numbers(batch.frames[0]) async for batch in batches] == [[36, 37, 38, 39]]
    assert pipeline.status()["a"].drops == 19 - 2


async def test_a_window_is_thinned_and_never_spans_two_plays(short):
    async with (sf.live(short, fps=50, loop=True, realtime=False) | sf.decode() | sf.window(8, 8)).open() as clips:
        starts = [frame_numbers(clip.frames)[:2] for clip in await read(clips, 3)]
    assert starts == [[0, 2], [16, 18], [0, 2]]


@pytest.mark.parametrize("source", [lambda videos: sf.streams(videos, 2, 6), lambda videos: sf.clips(videos, 6)])
def test_windows_of_files_hold_no_padding_and_stay_within_a_video(short, small, source):
    clips = list(source([short, small]) | sf.decode() | sf.window(8, 4))
    assert sorted(frame_numbers(clip.frames) for clip in clips) == sliding(0, 8, 4) + sliding(1000, 8, 4)
    assert all(clip.valid.all() and clip.times == pytest.approx(clip.indices / 100) for clip in clips)


def test_windows_that_would_have_gaps_are_refused(short):
    for stages, cure in [
        (sf.live(short) | sf.decode() | sf.map(lambda clip: clip), "before those stages"),
        (sf.live(short) | sf.decode() | sf.batch(2), "before batch"),
        (sf.live(short) | sf.window(2), "already"),
        (sf.clips(short, 4, shuffle=True) | sf.decode(), "don't follow each other"),
        (sf.clips(short, 4, step=9) | sf.decode(), "don't follow each other"),
        (sf.streams(short, 1, 4), "put decode"),
        (sf.source([1, 2]), "takes clips"),
    ]:
        with pytest.raises(sf.UsageError, match=cure):
            list(stages | sf.window(4))
