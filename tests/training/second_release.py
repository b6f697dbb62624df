"""Pipelines whose order has changed since 0.1.0. A state that it saved must still end its epoch in the old order."""

import streamflow as sf
from tests.footage import make_video


def make_videos(folder):
    sizes = [(32, 64), (64, 32), (32, 32)]
    return [(str(make_video(folder / f"{n}.mp4", 6 + n, size=sizes[n % 3])), n % 2) for n in range(10)]


def in_buckets(source):
    return source | sf.decode() | sf.resize(buckets=[(8, 16), (16, 8)], fit="crop") | sf.flip() | sf.batch(2)


KINDS = {
    "weights and buckets": lambda videos: in_buckets(
        sf.clips(videos, 2, sampling="random", shuffle=True, weights="balanced", seed=1)
    ),
    "buckets on ranks": lambda videos: in_buckets(sf.clips(videos, 4, shuffle=True, shard=(1, 2))),
    "shuffled by video": lambda videos: (
        sf.clips(videos, 4, shuffle=True, shard_by="video", shard=(0, 2)) | sf.decode() | sf.batch(2, collate=list)
    ),
}


def drawn(batch):
    clips = [clip for clip in (batch if isinstance(batch, list) else batch.clips()) if clip.valid.any()]
    return [[clip.video_id, clip.indices[clip.valid].tolist(), int(clip.rng.integers(1000))] for clip in clips]
