"""FFmpeg's decoders with NVDEC behind them. Making one takes about 40 ms and freeing one 230 ms, so they are kept."""

import atexit
import ctypes
import functools
import gc
import time
import weakref
from typing import Any

import av
import torch
from av.codec.hwaccel import HWAccel, HWDeviceType

from streamflow.forks import ForkSafeLock, ProcessBound
from streamflow.video.cuda.pixels import Coding
from streamflow.video.decode.pyav import strict_options
from streamflow.video.index.model import DecoderSetup

_WORD = ctypes.sizeof(ctypes.c_size_t)
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG
_MEMORY_SHARE = 16  # decoders may take one part in so many of a card's memory
_UNUSED_S = 30.0  # after which a decoder makes way for one of another format


class NotForNvdec(Exception):
    """Its text says why the CPU must decode this video: a phrase from a fixed set, since stats count frames by it."""


class NvdecDecoder(ProcessBound):
    """Decodes videos of one setup into GPU memory, which is complete in the order of its `stream`."""

    def __init__(self, setup: DecoderSetup, device: torch.device) -> None:
        self.setup, self.device = setup, device
        self.form: tuple[Any, ...] | None = None  # of every frame, once one has come out
        self.spoilt = False  # what a video left in it could change the next one's frames
        self.last_used = 0.0
        # An estimate: the driver's own memory, and some 30 frames for references and results.
        self.nbytes = 2**23 + setup.width * setup.height * (96 if "10" in (setup.pix_fmt or "") else 48)

    def open(self) -> None:
        self.stream = torch.cuda.Stream(self.device, priority=-1)
        options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
        hardware = HWAccel("cuda", str(self.device.index), False, options, is_hw_owned=True)
        with torch.cuda.device(self.device):
            self.stream.query()  # makes torch's context this thread's, where FFmpeg looks for it
            self.context = self.setup.create(hwaccel=hardware)
        if not self.context.is_hwaccel:
            raise NotForNvdec("this build of PyAV has no NVDEC")
        self.context.options |= strict_options(self.setup)
        _set_stream(self.context, self.stream.cuda_stream)

    def coding_of(self, frame: av.VideoFrame) -> Coding:
        """Check that the frame is like all others from this decoder, and return what its samples mean."""
        layout = frame.sw_format.name if frame.sw_format else None
        self._check_form(frame, layout)
        if layout not in ("nv12", "p010le"):
            raise NotForNvdec("it is not 4:2:0 of 8 or 10 bits")
        return Coding(8 if layout == "nv12" else 10, frame.colorspace, frame.color_range == _FULL_RANGE)

    def planes_of(self, frames: list[av.VideoFrame], bits: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Queue a copy of `frames` as luma [T, H, W, 1] and chroma [T, H/2, W/2, 2]. Keep them until it is done."""
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        luma, chroma = (
            torch.stack([torch.as_tensor(_PlaneMemory(plane), device=self.device) for plane in planes])
            for planes in zip(*(frame.planes for frame in frames), strict=True)
        )
        if bits > 8:
            luma, chroma = (rows.view(torch.int16) >> 16 - bits & 2**bits - 1 for rows in (luma, chroma))
        width = frames[0].width
        return luma[:, :, :width, None], chroma[:, :, :width].unflatten(2, (-1, 2))

    def _check_form(self, frame: av.VideoFrame, layout: str | None) -> None:
        form = layout, frame.height, frame.width, frame.colorspace, frame.color_range
        if form != (self.form or form):
            self.spoilt = True
            raise NotForNvdec("the size or format of its frames changes")
        self.form = form


class _PlaneMemory:
    """Shows torch the rows of a plane on the GPU. PyAV's own way, DLPack, fails in version 19.1."""

    def __init__(self, plane: av.video.plane.VideoPlane) -> None:
        shape, data = (plane.height, plane.line_size), (plane.buffer_ptr, False)
        self.__cuda_array_interface__ = {"shape": shape, "typestr": "|u1", "data": data, "version": 2}


def _set_stream(context: av.VideoCodecContext, stream: int) -> None:
    """Move FFmpeg's copy of each frame off the default stream, where it would wait for a whole training step.

    PyAV has no argument for it. Its HWAccel keeps FFmpeg's reference to the device in the field after `config`.
    """

    def word(address: int) -> ctypes.c_size_t:
        return ctypes.c_size_t.from_address(address)

    (own,) = (part for part in gc.get_referents(context) if type(part).__name__ == "HWAccel" and part.config)
    fields = [word(id(own) + offset).value for offset in range(0, HWAccel.__basicsize__, _WORD)]
    device = word(fields[fields.index(id(own.config)) + 1] + _WORD).value  # AVBufferRef.data
    if ctypes.c_int.from_address(device + _WORD).value != HWDeviceType.cuda:  # AVHWDeviceContext.type
        raise NotForNvdec("this build of PyAV can't be given a CUDA stream")
    word(word(device + 2 * _WORD).value + _WORD).value = stream  # AVHWDeviceContext.hwctx, and its stream


class DecoderPool(ProcessBound):
    """The decoders of one device. Where there is no room for another, the CPU is quicker than replacing one."""

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._device = device
        self._all: weakref.WeakSet[NvdecDecoder] = weakref.WeakSet()
        self._idle: list[NvdecDecoder] = []  # the longest unused comes first
        self._lock = ForkSafeLock()

    def take(self, setup: DecoderSetup) -> NvdecDecoder:
        with self._lock:
            if decoder := next((each for each in reversed(self._idle) if each.setup == setup), None):
                self._idle.remove(decoder)
                return decoder
            decoder, replaced = NvdecDecoder(setup, self._device), []  # those are freed on return, outside the lock
            while self._all and sum(each.nbytes for each in [decoder, *self._all]) > self.most_bytes:
                if not self._idle or self._idle[0].last_used > time.monotonic() - _UNUSED_S:
                    raise NotForNvdec("the GPU holds as many decoders as it has room for")
                replaced.append(self._idle.pop(0))
                self._all.remove(replaced[-1])
            self._all.add(decoder)
        try:
            decoder.open()
        except av.FFmpegError:
            raise NotForNvdec("FFmpeg can't use this GPU") from None
        return decoder

    def give_back(self, decoder: NvdecDecoder) -> None:
        if decoder.form is not None and not decoder.spoilt:
            with self._lock:
                decoder.last_used = time.monotonic()
                self._idle.append(decoder)


@functools.cache
def decoder_pool(device: torch.device) -> DecoderPool:
    pool = DecoderPool(device, torch.cuda.get_device_properties(device).total_memory // _MEMORY_SHARE)
    atexit.register(ctypes.pythonapi.Py_IncRef, ctypes.py_object(pool))  # freeing them would hold up the exit
    return pool
