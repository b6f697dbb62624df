"""The clock of whoever sends an RTSP stream, from its RTCP sender reports."""

import struct

from av.container import InputContainer

from streamflow.video.io.container import Packet

_REPORT = struct.Struct("IQI")  # how FFmpeg's AVRTCPSenderReport begins: the source, its NTP time, its RTP timestamp


class SenderClock:
    """FFmpeg dates timestamp 0 by the first report. The later ones tell how the sender's two clocks drift apart.

    The time that FFmpeg gives each packet would be simpler, but its H.264 parser hands that to the frame before.
    """

    def __init__(self, container: InputContainer, time_base: float) -> None:
        self.start: float | None = None  # the Unix time of timestamp 0, once a report has come
        self._container = container
        self._time_base = time_base
        self._drifts = len(container.streams) == 1  # with several, FFmpeg moves the timestamps instead
        self._last: tuple[int, int] | None = None

    def read(self, packet: Packet) -> None:
        if self.start is None and (start_us := self._container.start_time_realtime):
            self.start = start_us / 1e6
        if self._drifts and self.start is not None and packet.has_sidedata("rtcp_sr"):
            _, ntp, rtp = _REPORT.unpack_from(bytes(packet.get_sidedata("rtcp_sr")))
            if self._last is not None:
                ticks = (rtp - self._last[1] + 2**31) % 2**32 - 2**31
                self.start += (ntp - self._last[0]) / 2**32 - ticks * self._time_base
            self._last = ntp, rtp
