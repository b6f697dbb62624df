"""`clips(lengths=)`, alone and with aspect buckets and weights."""

from collections import Counter

import pytest

import streamflow as sf
from tests.footage import make_video
from tests.training.numbered import rows

FRAMES = [3, 5, 8, 9, 12, 17, 30, 6, 10, 20]
SIZES = [(32, 64), (64, 32)]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [make_video(folder / f"{n}.mp4", frames, size=SIZES[n % 2], rate=10) for n, frames in enumerate(FRAMES)]


@pytest.mark.parametrize("sampling", ["sequential", "random", "uniform"])
def test_each_video_gives_the_longest_length_that_fits(videos, sampling):
    loader = sf.clips(videos, lengths=[9, 5, 17], sampling=sampling, shuffle=True) | sf.decode() | sf.resize(16, 16)
    for clips in (list(loader), [clip for clip in rows(loader | sf.batch(3)) if clip.valid.any()]):
        clips.sort(key=lambda clip: clip.video_id)
        assert [len(clip.frames) for clip in clips] == [5, 5, 5, 9, 9, 17, 17, 5, 9, 17]
        assert [clip.video_id for clip in clips if not clip.valid.all()] == [0]


@pytest.mark.parametrize("pace", [{"stride": 2}, {"fps": 5}])
def test_a_length_fits_by_the_time_that_it_spans(videos, pace):
    clips = sf.clips(videos[2:6], lengths=[2, 5, 9], **pace) | sf.decode()
    assert [clip.indices.tolist() for clip in clips] == [[*range(0, 2 * count, 2)] for count in (2, 5, 5, 9)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_with_weights_and_aspects_every_epoch_has_as_many_batches(videos, ranks, drop_last):
    def loader(rank):
        options = {"sampling": "random", "shuffle": True, "weights": [n % 7 for n in range(30)], "shard": (rank, ranks)}
        sized = sf.clips(videos * 3, lengths=[3, 9], **options) | sf.decode() | sf.resize(buckets=[(8, 16), (16, 8)])
        return sized | sf.batch(4, drop_last=drop_last)

    loaders, counts, shapes = list(map(loader, range(ranks))), set(), Counter()
    for _ in range(5):
        counts |= set(map(len, loaders))
        epochs = list(map(list, loaders))
        counts |= set(map(len, epochs))
        real = [int(batch.valid.any(1).sum()) for epoch in epochs for batch in epoch]
        assert set(real) <= {0, 4} if drop_last else sum(real) == 30
        assert real.count(0) < ranks
        shapes.update(batch.frames.shape[1:4] for epoch in epochs for batch in epoch)
    assert len(counts) == 1 and len(shapes) == 4


@pytest.mark.parametrize(
    "options",
    [{"lengths": []}, {"lengths": 5}, {"lengths": [0]}, {"frames": 8}, {"step": 2}, {"sampling": "given"}],
    ids=str,
)
def test_what_cannot_go_with_lengths_is_refused(videos, options):
    with pytest.raises(sf.UsageError, match="lengths"):
        sf.clips(videos, **{"lengths": [5, 9]} | options)
