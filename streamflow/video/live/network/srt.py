"""SRT through the system's libsrt, since PyAV's FFmpeg is built without it."""

import contextlib
import ctypes
import ctypes.util
import functools
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from urllib.parse import SplitResult, unquote, urlsplit

from streamflow.errors import UsageError, VideoError

_WAITS_TO_RECEIVE, _RECEIVE_TIMEOUT_MS = 2, 14  # libsrt's numbers of its options
_TEXT_OPTIONS, _LATENCY_MS = {"passphrase": 26, "streamid": 46}, 23
_CONNECT_TIMEOUT_MS = 36
_CONNECTING, _CONNECTED = 4, 5
_TIMED_OUT = 6003
_POLL_S = 0.1
_MESSAGE_BYTES = 1500


def check_srt(url: str) -> None:
    _library()
    try:
        parts, query = _split(url)
        whole = parts.hostname and parts.port and query.pop("mode", "caller") == "caller"
        int(query.pop("latency", 0))
    except ValueError:
        whole = False
    if not whole or query.keys() - _TEXT_OPTIONS.keys():
        raise UsageError("an SRT camera is called at srt://host:port, with only streamid, passphrase and latency")


def _split(url: str) -> tuple[SplitResult, dict[str, str]]:
    parts = urlsplit(url, allow_fragments=False)  # a stream's id often begins with "#!::"
    pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
    return parts, {key: unquote(value) for key, _, value in pairs}


@functools.cache
def _library() -> ctypes.CDLL:
    if not (path := next(filter(None, map(ctypes.util.find_library, ("srt", "srt-gnutls", "srt-openssl"))), None)):
        raise UsageError("SRT needs the library libsrt: `apt install libsrt1.5-gnutls`, or `brew install srt`")
    srt = ctypes.CDLL(path)
    srt.srt_startup()
    srt.srt_setloglevel(2)  # or it prints each failed attempt
    srt.srt_rejectreason_str.restype = ctypes.c_char_p
    return srt


@contextlib.contextmanager
def open_srt(url: str, connect_s: float, read_s: float, stop: threading.Event) -> Iterator[SimpleNamespace]:
    """Give a file for FFmpeg to read. It ends when the connection is lost or silent, or `stop` is set."""
    srt, (parts, query) = _library(), _split(url)
    handle, message = srt.srt_create_socket(), ctypes.create_string_buffer(_MESSAGE_BYTES)

    def set_option(number: int, value: int | bytes) -> None:
        data = value if isinstance(value, bytes) else struct.pack("i", min(value, 2**31 - 1))
        if srt.srt_setsockflag(handle, number, data, len(data)):
            raise VideoError(url, "SRT refuses a value in its URL. A passphrase has 10 to 79 characters.")

    def waits(seconds: float, goes_on: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while goes_on() and not stop.is_set() and time.monotonic() < deadline:
            pass

    def read(most: int) -> bytes:
        def is_empty() -> bool:
            if (count := srt.srt_recv(handle, message, _MESSAGE_BYTES)) > 0:
                unread.extend(message[:count])  # type: ignore[arg-type]
            return bool(count < 0 and srt.srt_getlasterror(None) == _TIMED_OUT)

        if not unread:
            waits(read_s, is_empty)
        data, unread[:] = bytes(unread[:most]), unread[most:]
        return data

    unread = bytearray()
    try:
        for key in query.keys() & _TEXT_OPTIONS.keys():
            set_option(_TEXT_OPTIONS[key], query[key].encode())
        if "latency" in query:
            set_option(_LATENCY_MS, int(query["latency"]) // 1000)  # microseconds, as for FFmpeg
        set_option(_CONNECT_TIMEOUT_MS, int(1000 * connect_s))
        set_option(_WAITS_TO_RECEIVE, 0)
        address = _socket_address(url, parts)
        srt.srt_connect(handle, address, len(address))
        waits(connect_s, lambda: srt.srt_getsockstate(handle) == _CONNECTING and not stop.wait(_POLL_S / 5))
        if srt.srt_getsockstate(handle) != _CONNECTED:
            reason = srt.srt_getrejectreason(handle)
            cause = f"it can't be opened ({srt.srt_rejectreason_str(reason).decode()})."
            raise VideoError(url, cause if reason else f"no answer within {connect_s:g} s.")
        set_option(_WAITS_TO_RECEIVE, 1)
        set_option(_RECEIVE_TIMEOUT_MS, int(1000 * _POLL_S))
        yield SimpleNamespace(read=read, name="stream.ts")
    finally:
        srt.srt_close(handle)


def _socket_address(url: str, parts: SplitResult) -> bytes:
    """Return C's `sockaddr`, preferring IPv4."""
    try:
        family, *_, (host, port, *_) = min(socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_DGRAM))
    except OSError as error:
        raise VideoError(url, f"it can't be opened ({error.strerror}).") from None
    packed = socket.inet_pton(family, str(host))
    rest = struct.pack("!H", port) + (packed + bytes(8) if family == socket.AF_INET else bytes(4) + packed + bytes(4))
    return (struct.pack("BB", len(rest) + 2, family) if sys.platform == "darwin" else struct.pack("H", family)) + rest
