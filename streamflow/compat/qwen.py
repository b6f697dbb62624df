"""The hook in qwen-vl-utils."""

from typing import Any

import torch
from qwen_vl_utils import vision_process

from streamflow.compat.torchcodec import VideoDecoder

_NAME = "streamflow"


def install() -> None:
    # After any error it tries torchvision, which has no reader any more, and whose complaint would hide the cause.
    vision_process.VIDEO_READER_BACKENDS.update({_NAME: read_video, "torchvision": read_video})
    vision_process.FORCE_QWENVL_VIDEO_READER = _NAME
    vision_process.get_video_reader_backend.cache_clear()


def read_video(element: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any], float]:
    """Return the frames `[T, C, H, W]` that a message's video element asks for, their metadata, and their rate."""
    decoder = VideoDecoder(element["video"], num_ffmpeg_threads=0, device="cpu")
    rate = decoder.metadata.average_fps
    first, last, in_range = vision_process.calculate_video_frame_range(element, len(decoder), rate)
    count = vision_process.smart_nframes(element, in_range, rate)
    numbers = torch.linspace(first, last, count).round().long().tolist()
    metadata = {"fps": rate, "frames_indices": numbers, "total_num_frames": in_range, "video_backend": _NAME}
    return decoder.get_frames_at(numbers).data, metadata, count / in_range * rate
