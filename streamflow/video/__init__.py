"""Exact frames from video files. Plain synchronous code that knows nothing of the engine."""

from streamflow.video.convert import Converter, resize_frames
from streamflow.video.index import VideoIndex
from streamflow.video.index_store import load_index
from streamflow.video.inputs import VideoInput, describe, identity
from streamflow.video.limits import check_clip_size
from streamflow.video.opencv import load_opencv
from streamflow.video.picture import Picture
from streamflow.video.reader import Reader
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
