"""Datasets in which frame f of video v shows the number `v * SPACING + f`, and ways to read that back."""

import zlib

import numpy as np

from tests.footage import frame_numbers, make_video

SPACING = 200


def make_dataset(folder, lengths, **options):
    """Return `(path, label)` for each length. The label is the video's number, and None gives a broken file."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{video:02}.mp4" for video in range(len(lengths))]
    for video, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        if length is None:
            path.write_bytes(b"this is not a video" * 20)
        else:
            make_video(path, length, start=video * SPACING, **options)
    return [(str(path), video) for video, path in enumerate(paths)]


def every_frame(lengths):
    return [video * SPACING + frame for video, length in enumerate(lengths) for frame in range(length or 0)]


def shown(clip):
    """Return the numbers that a clip's real frames show."""
    return np.array(frame_numbers(clip.frames))[np.asarray(clip.valid)].tolist()


def rows(batches):
    return [clip for batch in batches for clip in batch.clips()]


def all_shown(batches):
    return [number for clip in rows(batches) for number in shown(clip)]


def summary(item):
    """Return plain data that differs if anything in an item does."""
    if not hasattr(item, "valid"):
        return np.asarray(item).tolist()
    names = ("times", "indices", "valid", "path", "paths", "video_id", "video_ids", "label", "labels", "first")
    fields = {
        key: np.asarray(value).tolist() for key, value in vars(item).items() if key in (*names, "layout", "pathways")
    }
    frames = np.asarray(item.frames)
    return fields | {"frames": [list(frames.shape), zlib.crc32(frames.tobytes())]}
