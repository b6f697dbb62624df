"""The parameter sets and slice headers of H.264 and HEVC. Whatever isn't understood raises `ValueError`."""

from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import NamedTuple

_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 138, 144, 244)  # H.264 profiles
_ASPECTS = "0 1 12/11 10/11 16/11 40/33 24/11 20/11 32/11 80/33 18/11 15/11 64/33 160/99 4/3 3/2 2".split()  # noqa: SIM905
_OWN_ASPECT = 255


class Bits:
    """Reads the fields of a NAL unit in turn."""

    def __init__(self, unit: bytes) -> None:
        data = unit.replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int = 1) -> int:
        self._left -= count
        value = self._value >> self._left  # a negative shift raises
        self._value ^= value << self._left
        return value

    def golomb(self) -> int:
        return self.take(2 * (self._left - self._value.bit_length()) + 1) - 1

    def golombs(self, count: int) -> list[int]:
        return [self.golomb() for _ in range(count)]


class H264Sequence(NamedTuple):
    width: int
    height: int
    chroma_format: int  # 1 for 4:2:0
    bit_depth: int
    frame_number_bits: int
    order_type: int  # 0 if slices state their place in display order, 2 if that is the decoding order
    order_bits: int
    may_have_fields: bool
    pixel_aspect: Fraction | None = None
    full_range: bool | None = None
    colors: tuple[int, int, int] | None = None  # primaries, transfer and matrix
    reorder_depth: int = 0


@lru_cache(maxsize=256)  # a dataset has few
def h264_sequence(unit: bytes) -> H264Sequence:
    bits = Bits(unit[1:])
    profile, _, chroma_format, bit_depth = bits.take(24) >> 16, bits.golomb(), 1, 8
    if profile in _WITH_CHROMA_FORMAT:
        if (chroma_format := bits.golomb()) == 3 and bits.take():
            raise ValueError("the colour planes are coded apart")
        bit_depth = 8 + bits.golombs(2)[0]
        if bits.take(2) & 1:
            for size in [16] * 6 + [64] * (6 if chroma_format == 3 else 2):
                _skip_scaling_list(bits, size * bits.take())
    frame_number_bits, order_type = 4 + bits.golomb(), bits.golomb()
    if order_type not in (0, 2):
        raise ValueError("the display order follows a cycle")
    order_bits = 0 if order_type else 4 + bits.golomb()
    bits.golomb(), bits.take()  # of references
    columns, rows, whole_frames = bits.golomb() + 1, bits.golomb() + 1, bits.take()
    bits.take(2 - whole_frames)
    left, right, top, bottom = bits.golombs(4) if bits.take() else (0, 0, 0, 0)
    width, height = 16 * columns - 2 * (left + right), 16 * rows - 2 * (top + bottom)  # in whole frames of 4:2:0
    sequence = H264Sequence(
        width, height, chroma_format, bit_depth, frame_number_bits, order_type, order_bits, not whole_frames
    )
    return _with_usability(sequence, bits) if bits.take() else sequence


def _skip_scaling_list(bits: Bits, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.golomb()
        if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
            return


def _with_usability(sequence: H264Sequence, bits: Bits) -> H264Sequence:
    aspect = full_range = colors = None
    if bits.take():
        if (code := bits.take(8)) == _OWN_ASPECT:
            across, down = bits.take(16), bits.take(16)
            aspect = Fraction(across, down) if down else None
        elif code < len(_ASPECTS):
            aspect = Fraction(_ASPECTS[code])
    bits.take(bits.take())  # overscan
    if bits.take():
        full_range = bool(bits.take(4) & 1)
        colors = (bits.take(8), bits.take(8), bits.take(8)) if bits.take() else None
    bits.golombs(2 * bits.take())  # where chroma lies
    bits.take(65 * bits.take())  # the rate
    buffers = 0
    for _ in range(2):  # models of a decoder's buffer
        if bits.take():
            buffers, count, _ = 1, bits.golomb() + 1, bits.take(8)
            for _ in range(count):
                bits.golombs(2), bits.take()
            bits.take(20)
    fields = bits.take(buffers + 1) & 1 or sequence.may_have_fields
    depth = (bits.take(), bits.golombs(5))[1][4] if bits.take() else 0
    return sequence._replace(
        may_have_fields=bool(fields), pixel_aspect=aspect, full_range=full_range, colors=colors, reorder_depth=depth
    )


def h264_sequences(units: Iterable[bytes]) -> list[H264Sequence]:
    return [h264_sequence(unit) for unit in dict.fromkeys(units) if unit[0] & 31 == 7]


class DisplayCounter:
    """Reads a picture's place in display order. That count wraps, and starts again at some keyframes."""

    def __init__(self, codec: str, units: Iterable[bytes]) -> None:
        self._hevc = codec == "hevc"
        if self._hevc:
            sets = {kind: [Bits(unit[2:]) for unit in set(units) if unit[0] >> 1 == kind] for kind in (33, 34)}
            layouts = set(product(map(_hevc_order_bits, sets[33]), map(_hevc_extras, sets[34])))
        else:
            layouts = {(each.order_bits, (each.frame_number_bits, 0)) for each in h264_sequences(units)}
        ((self._bits, self._skipped),) = layouts
        self.reach = 2**self._bits // 4  # pictures, within which the count can't have wrapped

    def restarts(self, slice_start: bytes) -> bool:
        return 16 <= slice_start[0] >> 1 <= 20 if self._hevc else slice_start[0] & 31 == 5

    def follows(self, earlier: bytes, later: bytes) -> bool:
        """Return whether one picture is shown soon after another, given how their first slices start."""
        wrap = 1 << self._bits
        return 0 < (self._count(later) - self._count(earlier)) % wrap <= wrap // 2

    def _count(self, slice_start: bytes) -> int:
        if self._hevc:
            kind, bits = slice_start[0] >> 1, Bits(slice_start[2:])
            bits.take(2 if 16 <= kind <= 23 else 1), bits.golomb(), bits.take(self._skipped[0])
            bits.golomb(), bits.take(self._skipped[1])
            return 0 if kind in (19, 20) else bits.take(self._bits)
        bits = Bits(slice_start[1:])
        bits.golombs(3), bits.take(self._skipped[0]), bits.golombs(self.restarts(slice_start))
        return bits.take(self._bits)


def _hevc_order_bits(bits: Bits) -> int:
    layers, _ = bits.take(8) >> 1 & 7, bits.take(96)
    described = [bits.take(2) for _ in range(8 if layers else 0)][:layers]
    bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in described))
    if bits.golombs(2)[1] == 3 and bits.take():
        raise ValueError("the colour planes are coded apart")
    bits.golombs(2), bits.golombs(4 * bits.take())
    return 4 + bits.golombs(3)[2]


def _hevc_extras(bits: Bits) -> tuple[int, int]:
    """Return how many bits a picture's parameter set adds to a slice's header, before its type and after."""
    bits.golombs(2)
    has_output_flag = bits.take(2) & 1
    return bits.take(3), has_output_flag
