"""`VideoDecoder` and `AudioDecoder`. Times are in seconds on the container's clock, which need not start at 0."""

import io
import json
import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import av
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from streamflow.compat.opening import as_read_errors, choose_stream, open_video
from streamflow.compat.torchcodec.metadata import AudioStreamMetadata, VideoStreamMetadata, on_ticks
from streamflow.compat.torchcodec.results import AudioSamples, Frame, FrameBatch
from streamflow.compat.torchcodec.transforms import filters_for
from streamflow.errors import UsageError, check_choice, check_count
from streamflow.video.sound.sound import Sound

__all__ = ["AudioDecoder", "AudioStreamMetadata", "VideoDecoder", "VideoStreamMetadata"]


class CpuFallbackStatus:
    """Always false, since no GPU was asked for."""

    status_known = True

    def __bool__(self) -> bool:
        return False

    def __str__(self) -> str:
        return "[CPU] Fallback status: No fallback required"


class VideoDecoder:
    """The frames of one video stream as tensors, by number or by time.

    Args:
        source: A path, a URL, bytes, a uint8 tensor of bytes, or a binary file that can seek.
        stream_index: The stream's number among those of all kinds. The default is the one that FFmpeg finds best.
        dimension_order: "NCHW" or "NHWC".
        num_ffmpeg_threads: How many threads share one read, each from a keyframe on. 0 takes the cores that are free.
        device: Only the CPU. Any other raises `UsageError`.
        seek_mode: "exact" or "approximate". Both give the exact frames.
        transforms: `Resize`, `CenterCrop` and `RandomCrop`, from `transforms` here or from torchvision's v2.
        output_dtype: `torch.uint8`, `torch.float32` from 0 to 1, or "auto" for float32 where the file has over 8 bits.
        custom_frame_mappings: ffprobe's JSON of the frames. streamflow needs none, and refuses one that isn't true.
    """

    cpu_fallback = CpuFallbackStatus()

    def __init__(
        self,
        source: Any,
        *,
        stream_index: int | None = None,
        dimension_order: Literal["NCHW", "NHWC"] = "NCHW",
        num_ffmpeg_threads: int = 1,
        device: str | torch.device | None = None,
        seek_mode: Literal["exact", "approximate"] = "exact",
        transforms: Sequence[Any] | None = None,
        output_dtype: torch.dtype | Literal["auto"] = torch.uint8,
        custom_frame_mappings: Any = None,
    ) -> None:
        check_choice("seek_mode", seek_mode, ("exact",) + ("approximate",) * (custom_frame_mappings is None))
        check_choice("dimension_order", dimension_order, ("NCHW", "NHWC"))
        check_choice("output_dtype", output_dtype, (torch.uint8, torch.float32, "auto"))
        if not isinstance(num_ffmpeg_threads, int | np.integer):
            raise UsageError(f"num_ffmpeg_threads must be a whole number, not {num_ffmpeg_threads!r}")
        if (device := torch.get_default_device() if device is None else torch.device(device)).type != "cpu":
            raise UsageError(f'streamflow decodes on the CPU, not on {device}. Pass device="cpu", and move the frames')
        header, _ = choose_stream(source := _checked(source), "video", stream_index)
        self._video = video = open_video(source, header, num_ffmpeg_threads)
        self.stream_index, self.metadata = header.index, VideoStreamMetadata.of(video, header)
        if custom_frame_mappings is not None and _ticks_in(custom_frame_mappings) != video.ticks.tolist():
            raise UsageError("custom_frame_mappings lists other frames than the video has. Leave it out")
        self._channels_first = dimension_order == "NCHW"
        self._deep = output_dtype == torch.float32 or (output_dtype == "auto" and _has_over_8_bits(header.pixel_format))
        self._filters = filters_for(transforms or (), (video.height, video.width))
        if self._filters or self._deep:
            self._filters.insert(0, "format=rgb48le" if self._deep else "format=rgb24")

    def __len__(self) -> int:
        return len(self._video)

    def __getitem__(self, key: int | slice) -> Tensor:
        if isinstance(key, slice):
            return self.get_frames_in_range(key.start, key.stop, key.step).data
        if not isinstance(key, int | np.integer):
            raise TypeError(f"frames are chosen by an int or a slice, not by a {type(key).__name__}")
        return self.get_frame_at(key).data

    def get_frame_at(self, index: int) -> Frame:
        """Return the frame of this number, which may count from the end."""
        return Frame(*vars(self.get_frames_at([index])[0]).values())

    def get_frames_at(self, indices: Tensor | Sequence[int] | NDArray[Any]) -> FrameBatch:
        """Return the frames of these numbers, which may come in any order and repeat."""
        wanted, video = np.asarray(indices), self._video
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise RuntimeError(f"indices must be a list of whole numbers, not {wanted.dtype} {list(wanted.shape)}")
        with as_read_errors():
            frames = video.read(
                wanted := wanted.astype(np.int64), color="rgb16" if self._deep else "rgb", filters=self._filters
            )
        data = torch.from_numpy(frames.astype(np.float32) / 65535 if self._deep else frames)
        times = (
            torch.from_numpy(video.container_times[wanted]),
            torch.from_numpy(on_ticks(video, video.durations[wanted])),
        )
        return FrameBatch(data.permute(0, 3, 1, 2) if self._channels_first else data, *times)

    def get_frames_in_range(self, start: int, stop: int, step: int = 1) -> FrameBatch:
        """Return the frames that the slice `start:stop:step` names."""
        return self.get_frames_at(range(len(self))[start:stop:step])

    def get_frame_played_at(self, seconds: float) -> Frame:
        """Return the frame that is on screen at this time."""
        self._check_time(seconds, IndexError)
        return self.get_frame_at(self._on_screen(seconds))

    def get_frames_played_at(self, seconds: Tensor | Sequence[float] | NDArray[Any]) -> FrameBatch:
        """Return the frame that is on screen at each of these times."""
        times = np.asarray(seconds, np.float64)
        for bound in (times.min(), times.max()) if times.size else ():
            self._check_time(bound, RuntimeError)
        return self.get_frames_at(self._on_screen(times))

    def get_frames_played_in_range(
        self, start_seconds: float, stop_seconds: float, fps: float | None = None
    ) -> FrameBatch:
        """Return the frames that are on screen from one time up to another, or with `fps` those at its ticks."""
        self._check_time(start_seconds, UsageError)
        end = self.metadata.end_stream_seconds
        if not start_seconds <= stop_seconds <= end:
            raise UsageError(f"stop_seconds must be from {start_seconds} to {end}, not {stop_seconds}")
        if start_seconds == stop_seconds:
            return self.get_frames_at([])
        if fps is None:
            first = self._on_screen(start_seconds)
            return self.get_frames_in_range(first, int(self._video.container_times.searchsorted(stop_seconds)))
        if not fps > 0:
            raise RuntimeError(f"fps must be above 0, not {fps}")
        ticks = start_seconds + np.arange(math.floor((stop_seconds - start_seconds) * fps + 0.5)) * (1 / fps)
        times = torch.from_numpy(ticks)
        return FrameBatch(self.get_frames_played_at(ticks).data, times, torch.full_like(times, 1 / fps))

    def get_all_frames(self, fps: float | None = None) -> FrameBatch:
        """Return every frame, or with `fps` those on screen at each of its ticks."""
        return self.get_frames_played_in_range(
            self.metadata.begin_stream_seconds, self.metadata.end_stream_seconds, fps
        )

    def _on_screen(self, seconds: Any) -> Any:
        """`Video.index_at` takes 0.7 + 0.1 for 0.8. To TorchCodec it is just before, and we give its frames."""
        return self._video.container_times.searchsorted(seconds, "right") - 1

    def _check_time(self, seconds: float, error: type[Exception]) -> None:
        begin, end = self.metadata.begin_stream_seconds, self.metadata.end_stream_seconds
        if not begin <= seconds < end:
            raise error(f"the video plays from {begin} s up to {end} s, so it has no frame at {seconds} s")


class AudioDecoder:
    """The samples of one sound stream, of a video or of a file with sound alone.

    Args:
        source: As for `VideoDecoder`.
        stream_index: The stream's number among those of all kinds. The default is the one that FFmpeg finds best.
        sample_rate: Samples a second. The default is the file's.
        num_channels: The default is the file's. Others are mixed as FFmpeg does, so mono is 3 dB above the mean of two.
    """

    def __init__(
        self,
        source: Any,
        *,
        stream_index: int | None = None,
        sample_rate: int | None = None,
        num_channels: int | None = None,
    ) -> None:
        header, duration = choose_stream(source := _checked(source), "audio", stream_index)
        self.stream_index, self.metadata = header.index, AudioStreamMetadata.of(header, duration)
        self._rate = sample_rate
        self._channels = None if num_channels is None else check_count("num_channels", num_channels)
        with as_read_errors():
            self._sound = Sound(source, stream=header.number or 0)

    def get_all_samples(self) -> AudioSamples:
        """Return the whole sound."""
        return self.get_samples_played_in_range()

    def get_samples_played_in_range(
        self, start_seconds: float = 0.0, stop_seconds: float | None = None
    ) -> AudioSamples:
        """Return the sound that there is from one time up to another, or to the end."""
        if stop_seconds is not None and not start_seconds <= stop_seconds:
            raise UsageError(f"stop_seconds must be at least {start_seconds}, not {stop_seconds}")
        with as_read_errors():
            samples, start_s, rate = self._sound.read(
                start_seconds, stop_seconds, rate=self._rate, channels=self.metadata.num_channels
            )
        if not samples.size and start_seconds != stop_seconds:
            raise RuntimeError(f"there is no sound from {start_seconds} s to {stop_seconds or 'the end'}")
        if self._channels and self._channels != len(samples):
            samples = _mixed(samples, self._channels, rate)
        return AudioSamples(torch.from_numpy(samples), start_s, samples.shape[1] / rate, rate)


def _mixed(samples: NDArray[np.float32], channels: int, rate: int) -> NDArray[np.float32]:
    if not samples.size:
        return np.empty((channels, 0), np.float32)
    frame = av.AudioFrame.from_ndarray(samples.T.reshape(1, -1).copy(), "flt", f"{len(samples)}c")
    frame.sample_rate, mixer = rate, av.AudioResampler("flt", f"{channels}c", rate)
    parts = [part.to_ndarray().reshape(-1, channels).T for part in mixer.resample(frame) + mixer.resample(None)]
    return np.ascontiguousarray(np.concatenate(parts, axis=1), np.float32)


def _checked(source: Any) -> Any:
    if isinstance(source, Tensor):
        return source.numpy().tobytes()
    is_file = hasattr(source, "read") and hasattr(source, "seek") and not isinstance(source, io.TextIOBase)
    if not is_file and not isinstance(source, str | bytes | os.PathLike):
        raise TypeError(f"a source is a path, a URL, bytes, a tensor or a binary file, not a {type(source).__name__}")
    return source


def _has_over_8_bits(pixel_format: str | None) -> bool:
    return pixel_format is not None and av.VideoFormat(pixel_format).components[0].bits > 8


def _ticks_in(mappings: Any) -> list[int]:
    try:
        frames = json.loads(mappings.read() if hasattr(mappings, "read") else mappings)["frames"]
        return sorted(int(frame["pts"] if "pts" in frame else frame["pkt_pts"]) for frame in frames)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"custom_frame_mappings is not ffprobe's JSON of frames with their pts: {error!r}") from None
