"""One sound stream of any file, read by time."""

import math
import warnings
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError, VideoWarning, check_count
from streamflow.forks import ForkSafeLock
from streamflow.items import Array
from streamflow.video.header import header_of
from streamflow.video.io.container import Container
from streamflow.video.io.inputs import VideoInput, open_storage
from streamflow.video.request import bytes_in
from streamflow.video.sound.reading import SoundFormat, SoundRuns, check_sound_size, placed, read_runs
from streamflow.video.sound.seeking import MUXED_AHEAD_S, WARM_UP_S, first_track

_MOST_RATE, _MOST_CHANNELS = 768_000, 64
_LONGEST_PACKET_S = 0.13  # AAC's, at 8 kHz
_SEEK_EXACTLY = ("mov", "wav", "mp3", "flac")  # other containers may land late
_UNSTAMPED = ("ac3", "eac3", "dts")  # FFmpeg stamps their packets by adding up lengths that it has rounded down


class Samples(NamedTuple):
    """A stretch of sound.

    Attributes:
        samples: float32 `[channels, samples]`, with full scale at 1.
        start_s: When the first sample falls, on the container's clock.
        rate: Samples a second.
    """

    samples: NDArray[np.float32]
    start_s: float
    rate: int


class Sound:
    """The sound of a video, or of a file that has no picture.

    Times are on the container's clock, on which a video's frames are at `video.container_times`. A `Sound` can be
    pickled, and threads that share one take turns.

    Args:
        source: A path, a URL, bytes (also as a flat uint8 array or tensor) or a binary file.
        stream: Which of the file's sound streams to read, from 0.

    Attributes:
        rate: The file's samples a second.
        channels: The file's count of channels.
        start_time: When the header says that the sound starts, in seconds.
        duration: How long the header says that it lasts, in seconds, or None.
        header: What the header says of this stream.
        file_header: What it says of the whole file.

    Raises:
        VideoError: The file can't be read, or has no such stream.
    """

    def __init__(self, source: VideoInput | Array, *, stream: int = 0) -> None:
        source = source if (content := bytes_in(source)) is None else content
        self._stream = check_count("stream", stream, least=0)
        self._storage = open_storage(source)
        self._reopen = partial(Sound, source, stream=stream)
        self._lock = ForkSafeLock()
        self._closed = False
        try:
            self.file_header = header_of(self._storage)
            sounds = [each for each in self.file_header.streams if each.kind == "audio"]
            if stream >= len(sounds):
                cause = f"there is no sound stream {stream}: the file has {len(sounds)}, numbered from 0."
                raise VideoError(self._storage.name, cause if sounds else "the file has no sound stream.")
            self.header = sounds[stream]
            if not self.header.rate or not self.header.channels:
                raise VideoError(self._storage.name, "its sound is empty, or FFmpeg has no decoder for it.")
        except BaseException:
            self.close()
            raise
        self.rate, self.channels = int(self.header.rate), self.header.channels
        self.start_time = self.header.start_time or 0.0
        self.duration = self.header.duration or self.file_header.duration

    def read(
        self,
        start_s: float | None = None,
        end_s: float | None = None,
        *,
        rate: int | None = None,
        channels: int | None = None,
    ) -> Samples:
        """Return the sound between two times, cut to where the file has some, which may leave no samples.

        A gap within it is silence. So is damage, which also gives a `VideoWarning`.

        Args:
            start_s: The time of the first sample. By default, the start of the sound.
            end_s: The time after the last sample. By default, the end of the sound.
            rate: Samples a second. By default, the file's.
            channels: By default, the file's. One channel is the mean of all, and other counts are FFmpeg's mix.
        """
        format = SoundFormat(
            self.rate if rate is None else check_count("rate", rate),
            self.channels if channels is None else check_count("channels", channels),
        )
        if format.rate > max(_MOST_RATE, self.rate) or format.channels > max(_MOST_CHANNELS, self.channels):
            raise UsageError(f"sound has at most {_MOST_RATE:,} samples a second and {_MOST_CHANNELS} channels")
        begin, end = -math.inf if start_s is None else float(start_s), math.inf if end_s is None else float(end_s)
        if not begin <= end:
            raise UsageError(f"start_s must not be after end_s, but they are {start_s} and {end_s}")
        stated_s = min(end, self.start_time + (self.duration or 0)) - max(begin, self.start_time)
        check_sound_size(self._storage.name, round(max(0, stated_s) * format.rate), format)
        # Rounded stamps may put the first sample a little before the stated start.
        begin = -math.inf if begin <= self.start_time else begin
        with self._lock:
            runs, damaged = self._runs(begin, end, format)
        if damaged:
            warnings.warn(f"{self._storage.name}: some of its sound is damaged, and is silence.", VideoWarning, 2)
        first_s = max(begin, min((at for at, _ in runs), default=self.start_time))
        end = min(end, max((at + run.shape[1] / format.rate for at, run in runs), default=first_s))
        check_sound_size(self._storage.name, count := round(max(0, end - first_s) * format.rate), format)
        return Samples(placed(runs, first_s, count, format)[0], first_s, format.rate)

    def _runs(self, begin: float, end: float, format: SoundFormat) -> tuple[SoundRuns, bool]:
        if self._closed:
            raise UsageError(f"{self._storage.name} is closed.")
        with closing(Container(self._storage)) as file:
            track = first_track(file, self._stream)
            assert track is not None
            if file.format in _UNSTAMPED:
                track = track._replace(tick_s=track.tick_s * self._slowness)
            # Matroska's index lists only a video's keyframes.
            guide: Any = file.videos[0] if file.videos and file.format != "mov" else track.stream
            file.choose(track.stream, guide)
            if (lead_s := begin - (2 * WARM_UP_S if file.format in _SEEK_EXACTLY else MUXED_AHEAD_S)) > self.start_time:
                with suppress(av.FFmpegError, OverflowError):  # then it reads from the start
                    file.container.seek(
                        int(lead_s / (track.tick_s if guide is track.stream else guide.time_base)), stream=guide
                    )
            runs, damaged = read_runs(track, begin, end, format)
            if runs and file.format == "mov" and self.duration:  # its last packet is filled up past the stated end
                at, samples = runs[-1]
                stated = round((self.start_time + self.duration - at) * format.rate)
                if 0 < samples.shape[1] - stated < _LONGEST_PACKET_S * format.rate:
                    runs[-1] = at, samples[:, : max(0, stated)]
            return runs, damaged

    @cached_property
    def _slowness(self) -> float:
        """How much longer a packet of a raw stream lasts than its stamps say."""
        with closing(Container(self._storage)) as file:
            packet = next(file.packets(stream := file.container.streams.audio[0]), None)
            samples = packet.duration * stream.time_base * self.rate if packet else None
        return float(math.ceil(samples) / samples) if samples else 1.0

    def close(self) -> None:
        """Close the file, as `with` does. A file object of yours stays open."""
        with self._lock:
            self._closed = True
            self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"<Sound {self._storage.name}: {self.channels} channels at {self.rate}/s>"
