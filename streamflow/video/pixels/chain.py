"""Pictures through a chain of FFmpeg's own filters, for pixels that must equal those of another program."""

import functools
import threading
from typing import Any

import av
import numpy as np

from streamflow.errors import UsageError
from streamflow.video.pixels.convert import COLORS
from streamflow.video.pixels.deep import DEEP_COLORS
from streamflow.video.pixels.filters import graph_for
from streamflow.video.pixels.hdr import ToneCurve
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.planes import Pixels
from streamflow.video.pixels.viewport import Viewport

_FORMATS = COLORS | DEEP_COLORS
_TURNS = "transpose=cclock_flip", "vflip", "hflip"  # for the parts of an `Orientation`

_per_thread = threading.local()  # the last graph, since one takes a millisecond to make


@functools.lru_cache(64)
def viewport_through(filters: tuple[str, ...], height: int, width: int) -> Viewport:
    """Return the viewport that shows what `filters`, such as "scale=320:240", make of an upright picture."""
    result = _apply(av.VideoFrame.from_ndarray(np.zeros((height, width, 3), np.uint8), format="rgb24"), filters)
    return Viewport.whole(result.height, result.width)._replace(interpolation="filters", filters=filters)


def draw_filtered(picture: Picture, filters: tuple[str, ...], color: str, out: Pixels, curve: ToneCurve | None) -> None:
    if curve is not None:
        raise UsageError('filters would leave this HDR video flat. If that is wanted, open it with hdr="keep".')
    frame, upright = picture.frame, [name for name, on in zip(_TURNS, picture.orientation, strict=True) if on]
    size = (frame.width, frame.height) if picture.orientation.transpose else (frame.height, frame.width)
    if size != (picture.height, picture.width):  # the stream has changed its size
        upright.append(f"scale={picture.width}:{picture.height}")
    result = _apply(frame, (*upright, *filters, f"format={_FORMATS[color]}"))
    if (result.height, result.width) != out.shape[:2]:
        raise UsageError(f'the filters {list(filters)} round this video\'s size. Put "format=rgb24" first.')
    out[...] = result.to_ndarray().reshape(out.shape)


def _apply(frame: av.VideoFrame, filters: tuple[str, ...]) -> Any:
    form = filters, frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
    known, graph = vars(_per_thread).pop("last", (None, None))
    try:
        graph = graph if known == form else graph_for(frame, filters)
        graph.push(frame)
        result = graph.pull()
    except (av.FFmpegError, ValueError) as error:
        raise UsageError(f"the filters {list(filters)} don't make a frame of each frame: {error}") from None
    _per_thread.last = form, graph
    return result
