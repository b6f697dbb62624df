"""Whether a video has sound, and of which form."""

from typing import NamedTuple

from streamflow.video.header import header_of
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.storage import Storage


class FileClock(NamedTuple):
    start_s: float  # of the first frame
    sound: tuple[int, int] | None  # the rate and the channels of the first sound stream


def clock_of(storage: Storage, index: VideoIndex) -> FileClock:
    sounds = (each for each in header_of(storage).streams if each.kind == "audio")
    return FileClock(index.start_s, next(((int(each.rate or 0), each.channels or 0) for each in sounds), None))
