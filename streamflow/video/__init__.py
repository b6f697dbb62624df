"""Exact frames from video files. Plain synchronous code that knows nothing of the engine."""

from streamflow.video.decode.opencv import load_opencv
from streamflow.video.decode.reader import Reader
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import load_index
from streamflow.video.io.inputs import VideoInput, describe, identity
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.convert import Converter, resize_frames
from streamflow.video.pixels.picture import Picture
from streamflow.video.video import Video

__all__ = [
    "Converter",
    "Picture",
    "Reader",
    "Video",
    "VideoIndex",
    "VideoInput",
    "check_clip_size",
    "describe",
    "identity",
    "load_index",
    "load_opencv",
    "resize_frames",
]
