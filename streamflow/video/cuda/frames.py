"""The NVDEC back end: PyAV's way of reaching frames, with a decoder on the GPU."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from streamflow.video.cuda.nvdec import DecoderPool, NotForNvdec
from streamflow.video.decode.pyav import PyAVFrames
from streamflow.video.index.decoding import decode_packet
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.container import Packet
from streamflow.video.io.storage import Storage

# Their standards fix every bit of a frame. Those of MPEG-2, MPEG-4 and JPEG leave the rounding to the decoder.
_EXACT_CODECS = ("h264", "hevc", "vp8", "vp9")
_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le")


class NvdecFrames(PyAVFrames):
    """Raises `NotForNvdec` at the first sign of trouble: the CPU's decoder says what is wrong, and what to show."""

    def __init__(self, storage: Storage, index: VideoIndex, pool: DecoderPool) -> None:
        _check(index)
        # A new decoder costs too much for each seek, so `_seek` puts an old one in the state of a new one.
        super().__init__(storage, replace(index, decoder=replace(index.decoder, stateless=True)), 1, "exact")
        self._pool = pool
        self.nvdec = pool.take(index.decoder)

    def frames(self, wanted: Sequence[int], final: bool) -> Iterator[av.VideoFrame]:
        frames = self._sound_frames(wanted, final)
        for _ in wanted:
            try:
                frame = next(frames, None)
            except av.FFmpegError:
                frame = None
            if frame is None:
                raise NotForNvdec("NVDEC met an error in it" if self.nvdec.form else "NVDEC refuses its size or format")
            yield frame

    def close(self) -> None:
        self._drop_decoder()
        super().close()
        self._pool.give_back(self.nvdec)

    def _seek(self, key: int) -> None:
        setup, decoder = self.nvdec.setup, self.nvdec.context
        self._decoder = decoder
        primed = setup.needs_first_packet and self._index.key_packets[key] > 0
        if primed:
            decoder.flush_buffers()
            decode_packet(decoder, self._with_extradata(next(self._source.starting_at(0))))
            decode_packet(decoder, None)
        super()._seek(key)
        if not setup.stateless and not primed and self._packets is not None:
            self._packets = itertools.chain([self._with_extradata(next(self._packets))], self._packets)

    def _with_extradata(self, packet: Packet) -> Packet:
        """Have the packet bring back the container's parameter sets, which others in a stream may have replaced."""
        if extradata := self.nvdec.setup.extradata:
            kind = packet_sidedata_type_from_literal("new_extradata")
            side_data = PacketSideData(kind, len(extradata))  # type: ignore[call-arg]
            side_data.update(extradata)
            packet.set_sidedata(side_data)
        return packet


def _check(index: VideoIndex) -> None:
    if index.decoder.name not in _EXACT_CODECS:
        raise NotForNvdec("its codec is not H.264, HEVC, VP8 or VP9")
    if index.decoder.pix_fmt not in _FORMATS:
        raise NotForNvdec("it is not 4:2:0 of 8 or 10 bits")
    if (index.height | index.width) & 1 or index.crop:
        raise NotForNvdec("its size is odd, or cropped by its container")
    if index.losses:
        raise NotForNvdec("it is damaged")
