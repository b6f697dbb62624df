"""Pixel budgets, buckets, and the geometry that follows every change of size."""

import numpy as np
import pytest
import torch

import streamflow as sf
from tests.footage import make_video

BUCKETS = [(16, 32), (32, 16), (24, 24)]
BOX = [30, 16, 58, 40]
MASK = np.zeros((64, 96), np.uint8)
MASK[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255


@pytest.mark.parametrize(
    ("size", "options", "result"),
    [
        ((720, 1280), {"max_pixels": 360 * 420, "multiple_of": 28}, (280, 504)),
        ((100, 130), {"max_pixels": 360 * 420, "multiple_of": 28}, (112, 140)),
        ((10, 4000), {"max_pixels": 4 * 28 * 28, "multiple_of": 28}, (28, 112)),
        ((90, 160), {"short_side": 64, "multiple_of": 16}, (64, 112)),
        ((90, 160), {"buckets": BUCKETS}, (16, 32)),
    ],
)
def test_sizes_keep_to_their_budget(size, options, result):
    (frame,) = sf.source([np.zeros((*size, 3), np.uint8)]) | sf.resize(**options)
    assert frame.shape[:2] == result


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("mixed"), [(32, 64), (64, 32), (32, 48), (32, 32)]
    (folder / "broken.mp4").write_bytes(b"no video")
    return [folder / "broken.mp4", *(make_video(folder / f"{n}.mp4", 4 + n % 3, size=sizes[n % 4]) for n in range(9))]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("sampling", ["sequential", "random"])
def test_buckets_lose_no_sample_keep_ranks_in_step_and_resume(sampling, ranks, mixed):
    def source(shard):
        return sf.clips(mixed, 2, sampling=sampling, shuffle=True, shard=shard) | sf.decode(on_error="skip")

    def line(rank):
        return source((rank, ranks)) | sf.resize(buckets=BUCKETS, fit="crop") | sf.flip() | sf.batch(3)

    def samples(clips):
        return sorted((clip.path, clip.indices.tolist()) for clip in clips if clip.valid.any())

    epochs = [list(line(rank)) for rank in range(ranks)]
    assert {len(epoch) for epoch in epochs} == {len(line(0))}
    assert samples(clip for epoch in epochs for batch in epoch for clip in batch.clips()) == samples(source(False))
    assert {batch.frames.shape[2:4] for epoch in epochs for batch in epoch} == set(BUCKETS)
    first, resumed = line(0), line(ranks - 1)
    for _ in first:
        break
    resumed.load_state_dict(first.state_dict())
    for batch, wanted in zip(resumed, epochs[-1][1:], strict=True):
        assert batch.paths == wanted.paths and (not wanted.valid.any() or np.array_equal(batch.frames, wanted.frames))


def test_buckets_refuse_what_would_mix_them(mixed):
    for start in (sf.source(mixed) | sf.decode(), sf.clips(mixed) | sf.decode() | sf.filter(bool)):
        with pytest.raises(sf.UsageError, match="bucket"):
            (start | sf.resize(buckets=BUCKETS) | sf.batch(2)).explain()
    whole_videos = sf.clips(mixed, shard=(0, 2), shard_by="video") | sf.decode()
    with pytest.raises(sf.UsageError, match="shard_by"):
        (whole_videos | sf.resize(buckets=BUCKETS) | sf.batch(2)).explain()


def test_with_buckets_a_stateful_function_sees_one_video(mixed):
    def one_video():
        paths = set()
        return lambda clip: paths.add(clip.path) or clip.replace(extras={"videos": len(paths)})

    loader = sf.clips(mixed[1:], 2) | sf.decode() | sf.resize(buckets=BUCKETS) | sf.stateful(one_video) | sf.batch(2)
    assert {count for batch in loader for count in batch.extras["videos"][batch.valid.any(1)]} == {1}


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    path = tmp_path_factory.mktemp("boxed") / "a.mp4"
    return sf.clips(make_video(path, 12, draw=lambda *_: np.dstack([MASK] * 3)), 1) | sf.decode()


ANEW, BARE = sf.map(lambda clip: sf.Clip(clip.frames)), sf.map(lambda clip: clip.frames)
CHAINS = {
    "crop": sf.crop(48, 48, "random_resized", area=(0.5, 1)) | sf.flip(),
    "fill": sf.resize(80, 60, fit="crop") | sf.flip(),
    "cut, then bars": sf.crop(56, 44, "random") | sf.resize(60, 90, fit="pad") | sf.flip(),
    "a new clip": sf.resize(48, 80) | sf.flip() | ANEW | sf.crop(40, 60, "random"),
    "bare frames": sf.crop(56, 70, "random") | BARE | sf.flip() | sf.map(sf.Clip),
    "batches": sf.crop(56, 70, "random")
    | sf.flip()
    | sf.batch(5)
    | sf.map(lambda batch: batch.frames)
    | sf.unbatch()
    | sf.map(sf.Clip),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_annotations_follow_the_pixels(chain, boxed):
    for clip in boxed | CHAINS[chain]:
        geometry, bright = clip.geometry, clip.frames[0, ..., 0] > 128
        rows, columns = np.nonzero(bright)
        (box,) = geometry.boxes([BOX])
        assert np.abs(box - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 1
        assert ((geometry.mask(MASK) > 0) != bright).mean() < 0.02
        assert np.allclose(geometry.inverse().points(geometry.points([[3, 5]])), [[3, 5]])
        assert (geometry.inverse().mask(bright) & (MASK == 0)).mean() < 0.02
        assert np.allclose(geometry.boxes(torch.tensor([BOX])), [box], atol=1e-3)
        assert np.array_equal(geometry.mask(torch.from_numpy(MASK)[None])[0], geometry.mask(MASK[..., None])[..., 0])


def test_a_change_of_size_that_geometry_cannot_follow_is_an_error(boxed):
    halved = boxed | sf.map(lambda clip: clip.replace(frames=clip.frames[:, ::2]))
    for line in (halved, halved | sf.resize(64, 96)):
        with pytest.raises(sf.UsageError, match="your own code"):
            next(iter(line)).geometry.points([0, 0])
    with pytest.raises(sf.UsageError, match="doesn't cover"):
        next(iter(boxed)).geometry.mask(MASK.T)
