"""The native core: a decoding loop and pixel kernels in C. Without it, PyAV and swscale do the same work."""

import importlib
import os
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import av
import av.codec.context

_absence = ""
if TYPE_CHECKING:
    from streamflow.video.native import _core as core
else:
    core: ModuleType | None = None
    try:
        core = importlib.import_module("streamflow.video.native._core")
    except ModuleNotFoundError:
        _absence = "the native core was not built: install streamflow again where there is a C compiler"
        if (_failure := Path(__file__).with_name("_core.failed")).exists():  # setup.py leaves it
            _absence = f"building the native core failed: {_failure.read_text(errors='replace').strip()}"
    except ImportError as error:
        _absence = f"the native core was built, but can't be loaded ({error}): install streamflow again"

__all__ = ["core", "describe", "support"]

# By the major version of libavutil: the offsets in an AVFrame of `flags`, `color_range`, `colorspace` and
# `decode_error_flags`. The core proves them on a frame of its own when it loads.
_FRAME_OFFSETS = {59: (292, 296, 308, 344), 60: (276, 280, 292, 320), 61: (276, 280, 292, 320)}
_KNOWN_CODEC_LIBRARIES = (61, 62, 63)  # whose structs begin as ffmpeg.h says


class Support(NamedTuple):
    kernels: str | None  # their name, if they are used
    no_decoder: str | None  # why the decoding loop is not used


@cache
def support() -> Support:
    choice = os.environ.get("STREAMFLOW_NATIVE", "")
    if choice == "0":
        return Support(None, "STREAMFLOW_NATIVE=0 turns the native core off")
    if core is None:
        return Support(None, _absence)
    kernels = core.choose_kernels(choice == "portable")
    codecs, utilities = av.library_versions["libavcodec"][0], av.library_versions["libavutil"][0]
    if codecs not in _KNOWN_CODEC_LIBRARIES or utilities not in _FRAME_OFFSETS:
        return Support(kernels, f"the native core doesn't know libavcodec {codecs}")
    return Support(kernels, core.load(av.codec.context.__file__, _FRAME_OFFSETS[utilities]))


def describe() -> str:
    """Return what decodes and converts frames in this process, and why if that is not the native core."""
    kernels, no_decoder = support()
    if no_decoder is None:
        return f"the native core, with {kernels} kernels"
    return f"PyAV{f' with {kernels} kernels' if kernels else ''}, since {no_decoder}"
