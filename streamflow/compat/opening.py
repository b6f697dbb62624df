"""What the look-alikes share: choosing a stream as FFmpeg does, and errors that programs for either library catch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamflow.errors import UsageError, VideoError
from streamflow.video.header import StreamHeader, read_header
from streamflow.video.video import Video


class ReadError(VideoError, RuntimeError):
    """A file that can't be read. TorchCodec and decord raise `RuntimeError` for that."""


@contextmanager
def as_read_errors() -> Iterator[None]:
    try:
        yield
    except VideoError as error:
        raise ReadError(error.path, error.cause) from None


def choose_stream(source: Any, kind: str, index: int | None = None) -> tuple[StreamHeader, float | None]:
    """Return the header of the stream of this number among all kinds, or of the best, and the file's duration."""
    with as_read_errors():
        file = read_header(source)
    index = (file.best_video if kind == "video" else file.best_sound) if index is None else index
    stream = next((each for each in file.streams if each.index == index), None)
    if stream is None or stream.kind != kind or stream.number is None:
        kinds = {each.index: each.kind for each in file.streams}
        raise UsageError(f"there is no {kind} stream{'' if index is None else f' at index {index}'}, only {kinds}")
    return stream, file.duration


def open_video(source: Any, stream: StreamHeader, threads: int) -> Video:
    """Neither library tone-maps HDR, and to both, no count of threads above 0 means as many as pay."""
    with as_read_errors():
        return Video(source, stream=stream.number or 0, threads=threads if threads > 0 else "auto", hdr="keep")
