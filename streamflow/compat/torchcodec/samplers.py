"""Clips of a `VideoDecoder`, as a `FrameBatch` whose leading axes are clips and frames.

The sampling range is where a clip may start, and by default ends where the last whole clip does. Frames past the
video's end are, by `policy`, the clip's last real one ("repeat_last"), its first ones again ("wrap") or an error.
Random starts come from torch's generator, so a seed gives the clips that it gives with TorchCodec.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from streamflow.compat.torchcodec.decoders import VideoDecoder
from streamflow.compat.torchcodec.results import FrameBatch
from streamflow.errors import UsageError, check_choice, check_count, check_positive

Policy = Literal["repeat_last", "wrap", "error"]


def clips_at_random_indices(
    decoder: VideoDecoder,
    *,
    num_clips: int = 1,
    num_frames_per_clip: int = 1,
    num_indices_between_frames: int = 1,
    sampling_range_start: int = 0,
    sampling_range_end: int | None = None,
    policy: Policy = "repeat_last",
) -> FrameBatch:
    """Return clips that start at random frames."""
    offsets = _offsets(num_frames_per_clip, check_count("num_indices_between_frames", num_indices_between_frames))
    first, end = _frame_range(len(decoder), int(offsets[-1]), sampling_range_start, sampling_range_end)
    starts = torch.randint(first, end, (check_count("num_clips", num_clips),))
    return _clips(decoder.get_frames_at, starts[:, None] + offsets, len(decoder), policy)


def clips_at_regular_indices(
    decoder: VideoDecoder,
    *,
    num_clips: int = 1,
    num_frames_per_clip: int = 1,
    num_indices_between_frames: int = 1,
    sampling_range_start: int = 0,
    sampling_range_end: int | None = None,
    policy: Policy = "repeat_last",
) -> FrameBatch:
    """Return clips whose first frames are spread evenly."""
    offsets = _offsets(num_frames_per_clip, check_count("num_indices_between_frames", num_indices_between_frames))
    first, end = _frame_range(len(decoder), int(offsets[-1]), sampling_range_start, sampling_range_end)
    starts = torch.linspace(first, end - 1, check_count("num_clips", num_clips), dtype=torch.int32)
    return _clips(decoder.get_frames_at, starts[:, None] + offsets, len(decoder), policy)


def clips_at_random_timestamps(
    decoder: VideoDecoder,
    *,
    num_clips: int = 1,
    num_frames_per_clip: int = 1,
    seconds_between_frames: float | None = None,
    sampling_range_start: float | None = None,
    sampling_range_end: float | None = None,
    policy: Policy = "repeat_last",
) -> FrameBatch:
    """Return clips that start at random times. Their frames are by default as far apart as the video's mean."""
    offsets = _offsets(num_frames_per_clip, _spacing(decoder, seconds_between_frames))
    begin, end = _time_range(decoder, float(offsets[-1]), sampling_range_start, sampling_range_end)
    starts = begin + (end - begin) * torch.rand(check_count("num_clips", num_clips), dtype=torch.float64)
    return _clips(decoder.get_frames_played_at, starts[:, None] + offsets, decoder.metadata.end_stream_seconds, policy)


def clips_at_regular_timestamps(
    decoder: VideoDecoder,
    *,
    seconds_between_clip_starts: float,
    num_frames_per_clip: int = 1,
    seconds_between_frames: float | None = None,
    sampling_range_start: float | None = None,
    sampling_range_end: float | None = None,
    policy: Policy = "repeat_last",
) -> FrameBatch:
    """Return clips that start a fixed time apart. Their frames are by default as far apart as the video's mean."""
    offsets = _offsets(num_frames_per_clip, _spacing(decoder, seconds_between_frames))
    begin, end = _time_range(decoder, float(offsets[-1]), sampling_range_start, sampling_range_end)
    step = check_positive("seconds_between_clip_starts", seconds_between_clip_starts)
    starts = torch.arange(begin, end, step, dtype=torch.float64)
    places = starts[starts < end, None] + offsets  # rounding can put the last start at the end
    return _clips(decoder.get_frames_played_at, places, decoder.metadata.end_stream_seconds, policy)


def _offsets(frames: int, spacing: float) -> Tensor:
    dtype = torch.float64 if isinstance(spacing, float) else torch.int64
    return torch.arange(check_count("num_frames_per_clip", frames), dtype=dtype) * spacing


def _spacing(decoder: VideoDecoder, seconds: float | None) -> float:
    return 1 / decoder.metadata.average_fps if seconds is None else check_positive("seconds_between_frames", seconds)


def _frame_range(count: int, reach: int, first: int, end: int | None) -> tuple[int, int]:
    first += count * (first < 0)
    end = max(1, count - reach) if end is None else min(count, end + count * (end < 0))
    if first >= end:
        raise UsageError(f"no clip can start from frame {first} up to {end}, in a video of {count} frames")
    return first, end


def _time_range(decoder: VideoDecoder, reach: float, begin: float | None, end: float | None) -> tuple[float, float]:
    first, last = decoder.metadata.begin_stream_seconds, decoder.metadata.end_stream_seconds
    begin, end = first if begin is None else begin, last - reach if end is None else min(end, last)
    if not first <= begin < end:
        raise UsageError(f"no clip can start from {begin} s up to {end} s, in a video from {first} s to {last} s")
    return begin, end


def _clips(read: Callable[[Tensor], FrameBatch], places: Tensor, end: float, policy: Policy) -> FrameBatch:
    """Read the frames at `places` [clips, frames], of which those from `end` on are not in the video."""
    check_choice("policy", policy, ("repeat_last", "wrap", "error"))
    real, columns = (places < end).sum(1, keepdim=True), torch.arange(places.shape[1])
    if policy == "error" and (real < len(columns)).any():
        raise UsageError('a clip goes past the end of the video, and the policy is "error"')
    frames = read(places.gather(1, columns % real if policy == "wrap" else columns.minimum(real - 1)).flatten())
    return FrameBatch(*(part.unflatten(0, places.shape) for part in vars(frames).values()))
