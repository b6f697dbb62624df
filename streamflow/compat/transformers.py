"""The hook in transformers: video processors, and `load_video(backend="streamflow")`."""

import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from transformers import video_processing_utils, video_utils

from streamflow.compat.torchcodec import VideoDecoder

_NAME = "streamflow"


def install() -> None:
    backends: dict[str, Any] = video_utils.VIDEO_DECODERS
    backends[_NAME] = read_video
    video_processing_utils.BaseVideoProcessor.fetch_videos = _fetch_videos


def read_video(source: Any, sample_indices_fn: Callable[..., Any], **options: Any) -> tuple[Any, Any]:
    """Return the chosen frames `[T, C, H, W]`, and transformers' metadata."""
    decoder = VideoDecoder(source, num_ffmpeg_threads=0, device=options.get("device", "cpu"))
    known = decoder.metadata
    metadata = video_utils.VideoMetadata(
        known.num_frames, known.average_fps, known.width, known.height, known.duration_seconds, _NAME
    )
    chosen = sample_indices_fn(metadata=metadata, **options)
    metadata.frames_indices = chosen
    return decoder.get_frames_at(chosen).data.contiguous(), metadata


def _fetch_videos(self: Any, video_url_or_urls: Any, sample_indices_fn: Callable[..., Any] | None = None) -> Any:
    if isinstance(video := video_url_or_urls, list):
        return list(
            zip(*map(functools.partial(self.fetch_videos, sample_indices_fn=sample_indices_fn), video), strict=True)
        )
    # `load_video` would download all of a URL. Only it knows YouTube's pages, and frames that are decoded already.
    if isinstance(video, str) and "://" in video and urlsplit(video).hostname not in ("youtube.com", "www.youtube.com"):
        return read_video(video, sample_indices_fn or video_utils.default_sample_indices_fn)
    return video_utils.load_video(video, backend=_NAME, sample_indices_fn=sample_indices_fn)
