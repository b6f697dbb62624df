"""The native back end: one call of C, without the GIL, decodes the wanted frames and writes each into its row."""

from streamflow.errors import VideoError
from streamflow.video.decode.output import FilePass
from streamflow.video.decode.pyav import SpareDecoders, quality_options, strict_options
from streamflow.video.decode.runs import Place, goes_on, plan_runs
from streamflow.video.index.model import DecoderSetup, VideoIndex
from streamflow.video.io.storage import LocalFile, Storage
from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.native import core, support
from streamflow.video.pixels.kernels import as_stored, geometry_of

_DAMAGED = "the file is damaged"
_OTHER_FORMAT = "the native kernels don't take this pixel format, or a size that changes"
_OTHER_SCALING = "the native kernels don't do this resize or conversion"


class NativeFrames:
    """Reads sound files in common formats. At anything else it sets `refusal`, and PyAV takes over."""

    def __init__(self, storage: Storage, index: VideoIndex, quality: str) -> None:
        self.refusal = _refusal(index)
        self.decoded = 0
        self.read_seconds = 0.0
        self._storage = storage
        self._index = index
        self._quality = quality
        self._spares = SpareDecoders("native", (index.decoder, quality))
        self._decoder: core.Decoder | None = None
        self._place: Place | None = None
        packets, setup = index.packets, index.decoder
        self._video = (
            *(packets.offsets, packets.sizes, packets.frames, index.frame_packets, packets.keys),
            *(index.from_timestamps, setup.may_skip, setup.stateless, setup.needs_first_packet, storage.size),
        )

    @property
    def position(self) -> int:
        return self._place.position if self._place else 0

    def read_into(self, asked: FilePass) -> float | None:
        """Return the seconds that converting took, or None if it has refused."""
        (outputs, wanted, curve, final, check_stop), storage, index = asked, self._storage, self._index
        orientation, format = index.orientation, index.decoder.pix_fmt
        targets, known, geometry = [], None, None
        for numbers, viewport, color, rows in outputs:
            if known != (viewport, color):
                known, geometry = (viewport, color), geometry_of(viewport, orientation, color, curve)
                if geometry and format and not core.converts(format, geometry, rows.shape[3]):
                    return self._refuse(_OTHER_FORMAT)
            if geometry is None:
                return self._refuse(_OTHER_SCALING)
            targets.append((numbers, geometry, as_stored(viewport.inside(rows), orientation, color)))
        if self._decoder is None:
            self._decoder = self._spares.take() or _new_decoder(index.decoder, self._quality)
        descriptor = storage.descriptor if isinstance(storage, LocalFile) else -1
        runs = plan_runs(index, wanted, final=final)
        status, place, decoded, read_s, convert_s = self._decoder.read_into(
            self._video, descriptor, self._read, runs, goes_on(index, self._place, runs[0]), targets, check_stop
        )
        self._place = Place(*place)
        self.decoded += decoded
        self.read_seconds += read_s
        storage.check_unchanged()
        if status != core.DONE:
            return self._refuse(_DAMAGED if status == core.DAMAGED else _OTHER_FORMAT)
        return convert_s

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder is not None and self._index.decoder.stateless:
            decoder.leave_file()
            self._spares.put(decoder)

    def _read(self, offset: int, count: int) -> bytes:
        if len(data := self._storage.read(offset, count)) < count:
            raise VideoError(self._storage.name, "the file is shorter than when it was opened.")
        return data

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


def _new_decoder(setup: DecoderSetup, quality: str) -> "core.Decoder":
    options = {
        "video_size": f"{setup.width}x{setup.height}" if setup.width and setup.height else None,
        "pixel_format": setup.pix_fmt,
        "bits_per_coded_sample": setup.bits_per_coded_sample,
        "colorspace": setup.colorspace,
        "color_range": setup.color_range,
        "has_b_frames": setup.reorder_depth,
        "threads": 1,
        "max_pixels": MAX_FRAME_PIXELS,
        **strict_options(setup),
        **quality_options(setup, quality),
    }
    text = ":".join(f"{name}={value}" for name, value in options.items() if value is not None)
    return core.Decoder(setup.name, setup.extradata, int.from_bytes(setup.tag.encode()[:4], "little"), text)
