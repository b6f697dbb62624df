"""FFmpeg's options for a connection."""

import atexit
import contextlib
import ctypes
import functools
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av.container.core

from streamflow.errors import UsageError
from streamflow.video.limits import MAX_FRAME_PIXELS

_DEFAULTS = {
    # No "file", so that a playlist can't name a local one.
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,rtmp,rtmps,crypto,data",
    "rtsp_transport": "tcp",  # UDP loses packets, and with them parts of pictures
    "allowed_media_types": "video+audio",
    "overrun_nonfatal": "1",  # for udp://
    "fpsprobesize": "0",
    "analyzeduration": "500000",  # what is read while probing comes late
    "max_pixels": str(MAX_FRAME_PIXELS),
    "tls_verify": "1",
}
_SEARCH_ALL_CLASSES = 3  # AV_OPT_SEARCH_CHILDREN | AV_OPT_SEARCH_FAKE_OBJ
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")  # the files that OpenSSL takes from a folder


def checked_options(options: Any) -> dict[str, str]:
    """Refuse a key that no protocol, demuxer, device or decoder has. FFmpeg would pass over it in silence."""
    if not isinstance(options, Mapping | None):
        raise UsageError(f"options must be a dict of FFmpeg's options, not a {type(options).__name__}")
    checked = {str(key): str(value) for key, value in (options or {}).items()}
    if unknown := [key for key in checked if not _is_known(key)]:
        raise UsageError(
            f"FFmpeg has no option {unknown[0]!r}: `ffmpeg -h full` lists them, and they take no dash here"
        )
    return checked


def _is_known(key: str) -> bool:
    ffmpeg = ctypes.CDLL(av.container.core.__file__)  # which leads to the libraries that it has loaded
    if not hasattr(ffmpeg, "av_opt_find"):  # except on Windows
        return True
    ffmpeg.av_opt_find.restype = ctypes.c_void_p
    for get_class in (ffmpeg.avformat_get_class, ffmpeg.avcodec_get_class):
        get_class.restype = ctypes.c_void_p
        if ffmpeg.av_opt_find(ctypes.byref(ctypes.c_void_p(get_class())), key.encode(), None, 0, _SEARCH_ALL_CLASSES):
            return True
    return False


def network_options(given: Mapping[str, str]) -> dict[str, str]:
    import ssl  # slow to import

    # PyAV's build of FFmpeg doesn't know where this system keeps its certificates.
    paths = ssl.get_default_verify_paths()
    trusted = None if "ca_file" in given else _as_one_file(paths.cafile, paths.capath)
    return {**_DEFAULTS, **({"ca_file": trusted} if trusted else {}), **given}


def _as_one_file(bundle: str | None, folder: str | None) -> str | None:
    """Python trusts a file of certificates and a folder of them, and FFmpeg takes only a file."""
    if folder is None:
        return bundle
    if not os.path.exists(joined := _join(bundle, folder)):  # old temporary files get cleaned away
        _join.cache_clear()
        joined = _join(bundle, folder)
    return joined


@functools.cache
def _join(bundle: str | None, folder: str) -> str:
    files = [file for file in Path(folder).glob("*") if _HASHED_NAME.fullmatch(file.name)]
    with tempfile.NamedTemporaryFile(prefix="streamflow-", suffix=".pem", delete=False) as joined:
        atexit.register(Path(joined.name).unlink, missing_ok=True)
        for file in [Path(bundle), *files] if bundle else files:
            with contextlib.suppress(OSError):
                joined.write(file.read_bytes() + b"\n")
    return joined.name
