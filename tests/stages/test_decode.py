import gc
import logging
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.runtime.buffers import lease_of
from tests.footage import frame_numbers, make_video

pytestmark = pytest.mark.usefixtures("no_leaks")

SOURCES = {
    "in order": lambda videos: sf.clips(videos, 8),
    "overlapping": lambda videos: sf.clips(videos, 4, stride=3, step=5),
    "shuffled": lambda videos: sf.clips(videos, 8, shuffle=True),
    "random": lambda videos: sf.clips(videos, 4, stride=4, sampling="random", clips_per_video=6, shuffle=True),
    "streams": lambda videos: sf.streams(videos, slots=2, frames=7),
}


@pytest.mark.parametrize("workers", [1, 5])
@pytest.mark.parametrize("source", SOURCES)
def test_every_way_of_reading_gives_the_pixels_of_a_plain_read(videos, source, workers):
    plain = []
    for path in videos:
        with sf.Video(path) as video:
            plain.append(video.read(range(len(video))))
    clips = list(SOURCES[source](videos) | sf.decode(workers=workers))
    assert sum(clip.valid.sum() for clip in clips) >= 72
    for clip in clips:
        assert np.array_equal(clip.frames[clip.valid], plain[clip.video_id][clip.indices[clip.valid]]) or not clip.path
        assert (clip.frames[~clip.valid] == (clip.frames[clip.valid][-1] if clip.valid.any() else 0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["BTHWC", "TBCHW"])
@pytest.mark.parametrize("source", ["in order", "random"])
def test_batches_are_the_same_under_every_executor_and_with_fusion_off(videos, source, layout):
    def read(fuse=True, **options):
        stages = sf.decode(**options) | sf.resize(48, 56) | sf.crop(40, 40, "random") | sf.flip()
        with (SOURCES[source](videos) | stages | sf.batch(4, layout)).configure(fuse=fuse) as pipeline:
            return [batch.frames for batch in pipeline]

    plain = read(fuse=False, workers=1)
    with ThreadPoolExecutor(2) as theirs:
        for executor in ["thread", "process", "inline", theirs]:
            frames = read(executor=executor, workers=2)
            assert all(np.array_equal(one, other) for one, other in zip(frames, plain, strict=True))
            assert all(one.flags.c_contiguous for one in frames)


def test_workers_write_straight_into_batches_that_are_used_again(videos):
    pipeline = sf.clips(videos * 8, 8, sampling="uniform") | sf.decode(workers=1) | sf.resize(96, 96) | sf.batch(1)
    assert "writes into the batch" in pipeline.explain()
    places = [lease_of(batch.frames).block.memory.ctypes.data for _ in range(3) for batch in pipeline]
    assert len(set(places)) < len(places) / 2


def test_clips_of_one_file_share_a_pass(videos):
    def decoded(group_size):
        source = sf.clips(videos[2:] * 16, 4, stride=40, sampling="random", group_size=group_size)
        pipeline = source | sf.decode(workers=1)
        return [clip.frames for clip in pipeline], pipeline.stats()["decode"].tallies["frames_decoded"]

    (apart, cost_apart), (together, cost_together) = decoded(1), decoded(16)
    assert np.array_equal(apart, together)
    assert cost_together < 0.7 * cost_apart


@pytest.mark.parametrize("source", ["in order", "streams"])
def test_reading_in_order_decodes_each_frame_about_once(videos, source):
    pipeline = SOURCES[source](videos) | sf.decode(workers=2)
    delivered = sum(clip.valid.sum() for clip in pipeline)
    assert delivered == 275 <= pipeline.stats()["decode"].tallies["frames_decoded"] <= 1.05 * delivered


@pytest.mark.parametrize("backend", ["pyav", "opencv"])
def test_colours_and_back_ends_give_the_same_frames(videos, backend):
    source = sf.clips(videos[2], 5, stride=9, sampling="spaced")
    (rgb,), (bgr,), (gray,) = (source | sf.decode(color, backend=backend) for color in ("rgb", "bgr", "gray"))
    assert np.array_equal(rgb.frames, bgr.frames[..., ::-1])
    assert gray.frames.shape == (5, 72, 128, 1)
    assert frame_numbers(gray.frames) == frame_numbers(rgb.frames) == (2000 + rgb.indices).tolist()


def test_a_path_or_bytes_with_no_sampling_is_the_whole_video(videos):
    with open(videos[0], "rb") as file:
        clips = list(sf.source([videos[0], file.read()]) | sf.decode())
    assert [frame_numbers(clip.frames) for clip in clips] == [list(range(30))] * 2


@pytest.fixture
def broken(tmp_path):
    paths = [tmp_path / f"broken {number}.mp4" for number in range(2)]
    for path in paths:
        path.write_text("<html>")
    return [str(path) for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("sampling", ["sequential", "random"])
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_broken_file_is_an_error_that_names_it_and_the_way_on(videos, broken, executor, sampling):
    with pytest.raises(sf.VideoError, match="broken 0") as caught:
        list(sf.clips([videos[0], broken[0]], 4, sampling=sampling) | sf.decode(executor=executor))
    assert caught.value.path == broken[0]
    assert 'on_error="skip"' in caught.value.__notes__[0]


@pytest.mark.parametrize("after", [sf.flip(0), sf.map(lambda clip: clip)])
def test_a_skipped_file_keeps_its_row_and_is_listed_and_counted(videos, broken, after, caplog):
    rows = [(broken[0], 1), (videos[0], 0), (broken[1], 1), (videos[1], 1)]
    source = sf.clips(rows, 4, sampling="uniform")
    pipeline = source | sf.decode(on_error="skip") | sf.resize(32, 32) | after | sf.batch(2)
    with caplog.at_level(logging.WARNING, "streamflow"):
        batches = [*pipeline, *pipeline]
    assert len(pipeline) == 2
    assert [batch.labels.tolist() for batch in batches] == [[-100, 0], [-100, 1]] * 2
    assert [batch.paths[0] for batch in batches] == broken * 2
    assert all(batch.valid.tolist() == [[False] * 4, [True] * 4] and not batch.frames[0].any() for batch in batches)
    assert list(pipeline.stats().skipped) == broken
    assert pipeline.stats()["decode"].skips == 4
    assert len(caplog.records) == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from asyncio's half-made loop
def test_running_out_of_descriptors_is_not_blamed_on_a_file(videos):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def exhaust(request):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        return request

    pipeline = sf.clips(videos, 4, sampling="random") | sf.map(exhaust) | sf.decode(on_error="skip")
    try:
        for _ in ("in a worker", "before the loop has started"):
            with pytest.raises((sf.StreamflowError, OSError), match="Too many open files"):
                list(pipeline)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    gc.collect()
    assert not pipeline.stats().skipped


def test_skipping_stops_at_its_budget(videos, broken):
    seen = []
    source = sf.clips([broken[0], videos[0], broken[1]], 4, sampling="spaced", clips_per_video=2)
    with pytest.raises(sf.VideoError, match=r"broken 1.*max_skips=1"):
        seen += source | sf.decode(on_error="skip", max_skips=1)
    assert len(seen) == 4


def test_a_file_that_changes_in_mid_epoch_is_an_error_and_not_other_frames(videos, tmp_path):
    path = shutil.copy(videos[0], tmp_path / "a.mp4")

    def swap(request):
        os.replace(make_video(tmp_path / "b.mp4", 20), path)
        return request

    with pytest.raises(sf.VideoError, match="has changed"):
        list(sf.clips(path, 30) | sf.map(swap) | sf.decode())


@pytest.mark.slow
def test_a_file_that_is_cut_short_warns_once(shared_videos):
    with pytest.warns(sf.VideoWarning, match="cut_short") as caught:
        clips = list(sf.clips(shared_videos / "broken/cut_short.mp4", 4, shuffle=True) | sf.decode(executor="process"))
    assert len(caught) == 1 < len(clips)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_every_awkward_file_reads_as_it_does_alone(shared_videos, executor):
    source = sf.clips(shared_videos / "awkward", 3, stride=7, sampling="random", clips_per_video=2)
    with source | sf.decode("bgr", executor=executor) as pipeline:
        clips = list(pipeline)
    assert len(clips) == 32
    for clip in clips:
        with sf.Video(clip.path) as video:
            assert np.array_equal(clip.frames[..., ::-1], video.read(clip.indices)), clip.path
