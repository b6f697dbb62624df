"""Rows as samples: their other columns, their random numbers, their frames and their cameras."""

import pickle

import numpy as np
import pytest
import torch

import streamflow as sf
from tests.footage import frame_numbers, make_video
from tests.samples.media import make_lossless


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return [str(make_video(folder / f"{n}.mp4", 50, start=100 * n)) for n in range(3)]


def one(row, stages=None, **options):
    (clip,) = sf.source([row]) | sf.clips(**options) | (stages or sf.decode())
    return clip


def draw(clip):
    return clip.replace(extras={"draws": [*clip.extras.get("draws", []), clip.rng.random()]})


def sometimes(clip):
    return clip.rng.random() < 2


def test_a_dict_gives_its_other_keys_as_meta(files):
    with open(files[1], "rb") as file:
        rows = [{"path": files[0], "label": 3, "text": "a"}, {"bytes": file.read(), "label": 4, "text": "b"}]
    (batch,) = sf.source(rows) | sf.decode() | sf.map(lambda clip: sf.Clip(clip.frames, label=clip.label)) | sf.batch(2)
    assert batch.meta == [{"text": "a"}, {"text": "b"}] and batch.labels.tolist() == [3, 4]
    assert [clip.meta["text"] for clip in batch.clips()] == ["a", "b"]
    with pytest.raises(sf.UsageError, match="a dict needs a video"):
        list(sf.source([{"file": files[0]}]) | sf.decode())


@pytest.mark.slow
def test_rng_depends_on_the_seed_the_epoch_and_the_sample_alone(files):
    def draws(executor="thread", epoch=0, **options):
        own = sf.map(draw, executor=executor) | sf.filter(sometimes, executor=executor) | sf.map(draw)
        pipeline = sf.clips(files, 2, sampling="segments", **options) | sf.decode() | own
        pipeline.set_epoch(epoch)
        return {clip.path: clip.extras["draws"] for clip in pipeline if clip.valid.any()}

    usual = draws()
    assert usual == draws("process") == draws(shuffle=True) == draws(shard=(0, 2)) | draws(shard=(1, 2))
    every = [number for run in (usual, draws(epoch=1), draws(seed=1)) for pair in run.values() for number in pair]
    assert len(set(every)) == 18


def test_the_parts_of_a_clip_draw_apart(files):
    twice = sf.clips(files, 2, sampling="spaced") | sf.decode() | sf.flat_map(lambda clip: [clip, clip])
    runs = [[clip.extras["draws"][0] for clip in twice | sf.map(draw, workers=workers)] for workers in (1, 2)]
    assert runs[0] == runs[1] and len(set(runs[0])) == 6


def test_the_first_releases_pickles_open():
    clip = sf.Clip(np.zeros((1, 4, 6, 3), np.uint8))
    (batch,) = sf.source([clip]) | sf.batch(1)
    for item in (clip, batch):
        for name in ("meta", "last", "_draws", "_geometry", *["pathways"] * (item is clip)):
            del vars(item)[name]
    clip, batch = pickle.loads(pickle.dumps((clip, batch)))
    assert (clip.meta, clip.last, clip.replace().geometry.size) == ({}, False, (4, 6))
    assert (batch.meta, batch.last.tolist(), next(batch.clips()).meta) == ([{}], [False], {})


@pytest.mark.parametrize(
    ("row", "options", "numbers"),
    [
        ({}, {"sampling": "uniform", "fps": 2, "frames": (2, 64)}, [6, 18, 31, 43]),
        ({}, {"sampling": "uniform", "fps": 2, "frames": (1, 2)}, [12, 37]),
        ({"end": 0.2}, {"sampling": "uniform", "fps": 2, "frames": (2, 64)}, [1, 3]),
        ({"times": [1.0, 0.03, 1.0]}, {"sampling": "given"}, [25, 1, 25]),
        ({"times": [0.04], "start": 1}, {"sampling": "given", "tolerance_s": 1e-4}, [26]),
        ({"indices": [3, -1]}, {"sampling": "given"}, [3, 49]),
        ({"at": 1}, {"sampling": lambda times, meta, rng: [times.searchsorted(meta["at"]), 0]}, [25, 0]),
    ],
)
def test_frames_are_chosen_as_asked(row, options, numbers, files):
    clip = one({"path": files[0], **row}, **options)
    assert clip.indices.tolist() == frame_numbers(clip.frames) == numbers


@pytest.mark.parametrize(
    ("row", "tolerance_s", "error", "words"),
    [
        ({"times": [0.02]}, 1e-4, sf.VideoError, "tolerance_s"),
        ({"times": [2.5]}, None, sf.VideoError, "no frame at 2.5"),
        ({"indices": [50]}, None, sf.VideoError, "no frame 50"),
        ({"indices": [1.5]}, None, sf.UsageError, "whole numbers"),
        ({"times": [float("nan")]}, None, sf.UsageError, "seconds"),
        ({}, None, sf.UsageError, '"times" or "indices"'),
    ],
)
def test_a_frame_that_is_not_there_is_an_error(row, tolerance_s, error, words, files):
    with pytest.raises(error, match=words):
        one({"path": files[0], **row}, sampling="given", tolerance_s=tolerance_s)


def test_clips_of_different_lengths_are_padded_in_their_batch(files):
    rows = [{"path": files[0], "indices": numbers} for numbers in ([1, 2, 3, 4], [5], [99], [6, 7])]
    line = sf.source(rows) | sf.clips(sampling="given") | sf.decode(on_error="skip") | sf.resize(32, 32)
    first, second = line | sf.batch(2, "BCTHW")
    assert first.indices.tolist() == [[1, 2, 3, 4], [5, -1, -1, -1]] and not first.frames[1, :, 1:].any()
    assert second.valid.tolist() == [[False, False], [True, True]] and second.frames.shape == (2, 3, 2, 32, 32)


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_cameras_show_the_same_moments_from_their_own_offsets(executor, files, tmp_path):
    depth = make_lossless(
        tmp_path / "depth.mkv", np.repeat(np.arange(1000, 1030, dtype=np.uint16), 64 * 96).reshape(30, 64, 96)
    )
    cameras = {"top": {"path": files[0], "start": 1}, "side": files[1], "depth": {"path": depth, "color": "gray16"}}
    rows = [{"cameras": cameras, "times": times} for times in ([0, 0.2], [0.4, 1.1])]
    decode = sf.decode(executor=executor, workers=1, on_error="skip")
    (batch,) = sf.source(rows) | sf.clips(sampling="given") | decode | sf.resize(32, 48) | sf.batch(2, "BTCHW")
    good, bad = batch.clips()
    assert batch.extras["top"] is batch.frames and batch.extras["side"].shape == (2, 2, 3, 32, 48)
    assert (frame_numbers(good.frames), frame_numbers(good.extras["side"])) == ([25, 30], [100, 105])
    assert good.extras["depth"][:, 0, 0, 0].tolist() == [1000, 1005]
    assert not bad.valid.any() and not bad.extras["side"].any()


def by_replace(item):
    return item.replace(frames=255 - item.frames)


def by_assignment(item):
    item.frames = 255 - item.frames
    return item


def by_its_name(item):
    item.extras["top"] = 255 - item.frames
    return item


@pytest.mark.parametrize("invert", [by_replace, by_assignment, by_its_name])
def test_frames_stay_the_first_camera_whichever_of_the_two_is_changed(invert, files):
    line = sf.clips([{"cameras": {"top": files[0], "side": files[1]}, "times": [0]}], sampling="given") | sf.decode()
    (plain,) = line | sf.batch(1)
    for stages in (
        sf.map(invert) | sf.batch(1),
        sf.batch(1) | sf.map(invert, executor="inline"),
        sf.batch(1) | sf.stateful(lambda: invert) | sf.batch(1),
    ):
        (batch,) = line | stages
        assert batch.extras["top"] is batch.frames and np.array_equal(batch.frames, 255 - plain.frames)
        assert np.array_equal(batch.extras["side"], plain.extras["side"])


@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip)])
def test_cameras_share_a_random_crop(between, files):
    rows = sf.source([{"cameras": {"a": files[0], "b": files[0]}}] * 4) | sf.clips(frames=2, sampling="random")
    (batch,) = (
        rows | sf.decode() | between | sf.crop(32, 32, "random_resized") | sf.flip() | sf.batch(4) | sf.normalize()
    )
    assert np.array_equal(batch.frames, batch.extras["b"]) and batch.extras["b"].shape == (4, 2, 32, 32, 3)
    assert len(set(batch.geometry)) == 4


@pytest.mark.parametrize("color", ["rgb", "rgb16"])
@pytest.mark.parametrize("between", [sf.flip(0), sf.map(lambda clip: clip)])
def test_only_a_depth_camera_is_resized_by_the_nearest_pixel(between, color, files, tmp_path):
    stripes = np.tile(np.uint16([0, 65535]), (1, 64, 48))
    path = make_lossless(tmp_path / "stripes.mkv", stripes)
    cameras = {"a": files[0], "depth": {"path": path, "color": "gray16"}, "b": {"path": path, "color": "rgb16"}}
    clip = one({"cameras": cameras, "times": [0]}, sf.decode(color) | between | sf.resize(32, 48), sampling="given")
    assert (clip.extras["depth"] == 65535).all() and np.abs(clip.extras["b"] / 65535 - 0.5).max() < 0.02


def test_video_is_indexed_sliced_and_read_by_time(files):
    with sf.Video(np.fromfile(files[0], np.uint8)) as video:
        assert (video.codec, video.start_time, video[3].shape) == ("h264", 0, (64, 96, 3))
        assert frame_numbers(video[10:2:-4]) == [10, 6] and frame_numbers(video[np.array([-1, 0])]) == [49, 0]
        assert frame_numbers(video.read_at([1.01, 0], size=(32, 40), color="gray")) == [25, 0]
        assert np.array_equal(video.read_at(0.2), video[np.int64(5)]) and len(video[60:]) == 0
        resized = one({"path": files[0], "indices": [7]}, sf.decode("bgr") | sf.resize(20, 30), sampling="given")
        assert np.array_equal(video.read([7], size=(20, 30), color="bgr"), resized.frames)
        with pytest.raises(sf.VideoError, match="tolerance_s"):
            video.read_at([0.02], tolerance_s=0.001)


@pytest.mark.parametrize("form", [np.asarray, list, np.ndarray.tolist, torch.from_numpy])
def test_a_mask_chooses_frames_and_is_not_taken_for_the_numbers_0_and_1(form, files):
    with sf.Video(files[0]) as video:
        mask = np.arange(50) % 20 == 5
        assert frame_numbers(video[form(mask)]) == [5, 25, 45]
        with pytest.raises(IndexError, match="50 frames, but the mask has 2"):
            video.read(form(mask[:2]))


def test_start_time_is_the_containers(tmp_path):
    with sf.Video(make_video(tmp_path / "a.mkv", 5, ticks=range(50, 55))) as video:
        assert (video.start_time, video.times[0]) == (2, 0)
