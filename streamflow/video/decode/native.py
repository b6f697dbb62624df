"""The native back end: one call of C, without the GIL, decodes the wanted frames and writes each into its row."""

import threading
from collections.abc import Callable, Sequence

from streamflow.video.decode.output import Output
from streamflow.video.decode.pyav import quality_options, strict_options
from streamflow.video.index.model import DecoderSetup, VideoIndex
from streamflow.video.io.storage import LocalFile, Storage
from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.native import core, support
from streamflow.video.pixels.kernels import as_stored, geometry_of

_DAMAGED = "the file is damaged"
_OTHER_FORMAT = "the native kernels don't take this pixel format, or a size that changes"
_OTHER_SCALING = "the native kernels don't do this resize or conversion"

# A new decoder faults in all its frame buffers, which takes as long as decoding two frames. So each thread keeps
# the last one that it closed, for the next file from the same encoder.
_spare = threading.local()


class NativeFrames:
    """Reads sound files in common formats. At anything else it sets `refusal`, and PyAV takes over."""

    def __init__(self, storage: Storage, index: VideoIndex, threads: int, quality: str) -> None:
        self.refusal = _refusal(index)
        self.met_damage = False
        self.position = self.decoded = 0
        self.read_seconds = 0.0
        self._storage = storage
        self._index = index
        self._settings = index.decoder, threads, quality
        self._decoder: core.Decoder | None = None
        packets, setup = index.packets, index.decoder
        self._video = (
            *(packets.offsets, packets.sizes, packets.frames),
            *(index.frame_packets, index.keyframes, index.key_packets, packets.keys),
            *(index.from_timestamps, setup.may_skip, setup.stateless, setup.needs_first_packet, storage.size),
        )

    def read_into(self, outputs: Sequence[Output], final: bool, check_stop: Callable[[], None]) -> float | None:
        """Return the seconds that converting took, or None if it has refused."""
        storage, orientation, format = self._storage, self._index.orientation, self._index.decoder.pix_fmt
        targets = []
        for numbers, viewport, color, rows in outputs:
            if (geometry := geometry_of(viewport, orientation, color)) is None:
                return self._refuse(_OTHER_SCALING)
            if format and not core.converts(format, geometry, rows.shape[3]):
                return self._refuse(_OTHER_FORMAT)
            targets.append((numbers, geometry, as_stored(viewport.inside(rows), orientation, color)))
        if self._decoder is None:
            spare = getattr(_spare, "decoders", {}).pop(self._settings, None)
            self._decoder = spare or _new_decoder(*self._settings)
        descriptor = storage.descriptor if isinstance(storage, LocalFile) else -1
        status, self.position, decoded, read_s, convert_s = self._decoder.read_into(
            self._video, descriptor, storage.read, targets, final, check_stop
        )
        self.decoded += decoded
        self.read_seconds += read_s
        storage.check_unchanged()
        if status != core.DONE:
            self.met_damage = status == core.DAMAGED
            return self._refuse(_DAMAGED if status == core.DAMAGED else _OTHER_FORMAT)
        return convert_s

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        setup, threads, _ = self._settings
        if decoder is not None and setup.stateless and threads == 1:
            decoder.leave_file()
            _spare.decoders = {self._settings: decoder}

    def _refuse(self, reason: str) -> float | None:
        self.refusal, self._decoder = reason, None
        return None


def _refusal(index: VideoIndex) -> str | None:
    if reason := support().no_decoder:
        return reason
    if not index.packets.direct:
        return "this container's packets need FFmpeg's demuxer"
    if index.crop:
        return "the container crops its frames"
    return _DAMAGED if index.losses else None


def _new_decoder(setup: DecoderSetup, threads: int, quality: str) -> "core.Decoder":
    options = {
        "video_size": f"{setup.width}x{setup.height}" if setup.width and setup.height else None,
        "pixel_format": setup.pix_fmt,
        "bits_per_coded_sample": setup.bits_per_coded_sample,
        "colorspace": setup.colorspace,
        "color_range": setup.color_range,
        "has_b_frames": setup.reorder_depth,
        "threads": threads,
        "max_pixels": MAX_FRAME_PIXELS,
        **strict_options(setup),
        **quality_options(setup, quality),
    }
    text = ":".join(f"{name}={value}" for name, value in options.items() if value is not None)
    return core.Decoder(setup.name, setup.extradata, int.from_bytes(setup.tag.encode()[:4], "little"), text)
