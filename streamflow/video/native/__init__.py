"""The native core: a decoding loop and pixel kernels in C. Without it, PyAV and swscale do the same work."""

import importlib
import os
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import av
import av.codec.context

if TYPE_CHECKING:
    from streamflow.video.native import _core as core
else:
    try:
        core: ModuleType | None = importlib.import_module("streamflow.video.native._core")
    except ImportError:
        core = None

__all__ = ["core", "describe", "support"]

# By the major versions of libavcodec and libavutil: the offsets in an AVFrame of `flags`, `color_range`,
# `colorspace` and `decode_error_flags`. A test holds them to what PyAV reads.
_FRAME_OFFSETS = {(62, 60): (276, 280, 292, 320), (63, 61): (276, 280, 292, 320)}


class Support(NamedTuple):
    kernels: str | None  # their name, if they are used
    no_decoder: str | None  # why the decoding loop is not used


@cache
def support() -> Support:
    choice = os.environ.get("STREAMFLOW_NATIVE", "")
    if choice == "0":
        return Support(None, "STREAMFLOW_NATIVE=0 turns the native core off")
    if core is None:
        return Support(None, "the native core was not built: install streamflow again where there is a C compiler")
    kernels = core.choose_kernels(choice == "portable")
    majors = av.library_versions["libavcodec"][0], av.library_versions["libavutil"][0]
    if majors not in _FRAME_OFFSETS:
        return Support(kernels, f"the native core doesn't know libavcodec {majors[0]}")
    return Support(kernels, core.load(av.codec.context.__file__, _FRAME_OFFSETS[majors]))


def describe() -> str:
    """Return what decodes and converts frames in this process, and why if that is not the native core."""
    kernels, no_decoder = support()
    if no_decoder is None:
        return f"the native core, with {kernels} kernels"
    return f"PyAV{f' with {kernels} kernels' if kernels else ''}, since {no_decoder}"
