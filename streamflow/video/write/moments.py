"""From what reaches `write` to the frames that it encodes, each with its time and its sound."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError
from streamflow.items import AUDIO, AUDIO_VALID, Clip, is_array
from streamflow.video.write.encoder import CLOCK, FrameSound


class Moment(NamedTuple):
    picture: NDArray[np.uint8]
    tick: int
    captured_at: float | None = None
    sound: FrameSound | None = None


def steady_moments(item: Any, fps: float, written: int) -> list[Moment]:
    """Return the real frames of a clip or an array, at a steady rate, after so many that are `written`."""
    moments = _clip_moments(item) if isinstance(item, Clip) else [Moment(each, 0) for each in _as_pictures(item)]
    return [moment._replace(tick=round(number / fps * CLOCK)) for number, moment in enumerate(moments, written)]


def timed_moments(item: Any, sound_rate: int | None, written: int) -> list[Moment]:
    """Return the real frames of a clip at their own times, each with the sound from there up to the next."""
    moments = _clip_moments(item) if isinstance(item, Clip) else [Moment(each, 0) for each in _as_pictures(item)]
    if not isinstance(item, Clip) or (_is_untimed(item) and written + len(moments) > 1):
        raise UsageError("these frames have no times. Keep the clip's, with clip.replace(frames=…), or give fps=")
    if sound_rate is None or AUDIO not in item.extras or not moments:
        return moments
    samples, heard = _sound_of(item)
    ticks = sorted({moment.tick for moment in moments})
    starts = [round((tick - ticks[0]) * sound_rate / CLOCK) for tick in ticks]
    if len(moments) < len(item.valid):  # the silence that goes with padding would outlast the picture
        samples = samples[:, : max(heard, starts[-1] + 1)]
    parts = dict(zip(ticks, np.split(samples, starts[1:], axis=1), strict=True))
    return [moment._replace(sound=FrameSound(parts[moment.tick], sound_rate)) for moment in moments]


def _sound_of(clip: Clip) -> tuple[NDArray[np.float32], int]:
    """Return the samples, and where the real ones end. Only as `decode` gave them are their rate and scale known."""
    samples = np.atleast_2d(_on_host(clip.extras[AUDIO]))
    valid = _on_host(clip.extras.get(AUDIO_VALID, np.ones(samples.shape[-1], bool)))
    if samples.dtype.kind != "f" or samples.shape[1:] != valid.shape or len(samples) > 8:
        raise UsageError(
            f'extras["audio"] is {samples.dtype} {list(samples.shape)}, and not the floats [channels, {valid.size}] '
            "of decode(audio=). Change the sound after write(), or pass audio=False"
        )
    return samples.astype(np.float32, copy=False), len(np.trim_zeros(valid, "b"))


def _clip_moments(clip: Clip) -> list[Moment]:
    frames, times, valid = _as_pictures(clip.frames), _on_host(clip.times).tolist(), _on_host(clip.valid)
    if not len(frames) == len(times) == len(valid):
        raise UsageError(f"the clip has {len(frames)} frames, but {len(times)} times and {len(valid)} valid")
    began = None if clip.captured_at is None else clip.captured_at - times[-1]
    return [
        Moment(frames[row], round(times[row] * CLOCK), None if began is None else began + times[row])
        for row in np.flatnonzero(valid)
    ]


def _is_untimed(clip: Clip) -> bool:
    """Return whether it has the times and indices that `Clip(frames)` makes up."""
    return not _on_host(clip.times).any() and _on_host(clip.indices).tolist() == list(range(len(clip.indices)))


def _on_host(array: Any) -> NDArray[Any]:
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def _as_pictures(frames: Any) -> NDArray[np.uint8]:
    if not is_array(frames):
        raise UsageError(f"write() takes clips or arrays of frames, not a {type(frames).__name__}")
    if not str(frames.dtype).endswith(("uint8", "uint16")):
        raise UsageError(f"write() takes uint8 or uint16 frames, not {frames.dtype}: put it before normalize()")
    given = _on_host(frames)
    pictures = given[None, ..., None] if given.ndim == 2 else given[None] if given.ndim == 3 else given
    if pictures.ndim != 4 or pictures.shape[3] not in (1, 3, 4) or 0 in pictures.shape[1:]:
        raise UsageError(f"write() takes frames [T, H, W, C] with 1, 3 or 4 channels, not {list(given.shape)}")
    return pictures if pictures.dtype == np.uint8 else (pictures >> 8).astype(np.uint8)
