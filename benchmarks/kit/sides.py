"""Sides, and parts of sides, that several benchmarks share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import streamflow as sf

BATCH, SIDE = 4, 224
_MOST_LEVELS = 8  # in the mean: scalers differ by less


def random_clips(videos: Any, frames: int = 8, stride: int = 8, **decoding: Any) -> sf.Pipeline:
    """One random clip of each video an epoch, in batches of `BATCH`."""
    clips = sf.clips(videos, frames, stride, sampling="random", shuffle=True)
    return clips | sf.decode(**decoding) | sf.resize(SIDE, SIDE) | sf.batch(BATCH, drop_last=True)


def torchcodec_frames(video: Any, indices: Sequence[int]) -> Any:
    """TorchCodec at its fastest: no scan of the file, one thread, and OpenCV's cheapest scaler."""
    import cv2
    from torchcodec.decoders import VideoDecoder

    cv2.setNumThreads(1)
    decoder = VideoDecoder(video, seek_mode="approximate", dimension_order="NHWC", num_ffmpeg_threads=1)
    pictures = decoder.get_frames_at(list(indices)).data.numpy()
    return np.stack([cv2.resize(each, (SIDE, SIDE), interpolation=cv2.INTER_NEAREST) for each in pictures])


def look_alike(these: Any, those: Any) -> bool:
    these, those = np.asarray(these, np.float32), np.asarray(those, np.float32)
    return these.shape == those.shape and bool(np.abs(these - those).mean() <= _MOST_LEVELS)
