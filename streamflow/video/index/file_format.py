"""An index on disk: a header line, then, compressed with a checksum, a line of JSON and the arrays it points into."""

import json
import zlib
from dataclasses import fields, is_dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np

from streamflow.video.index.model import DecoderSetup, Margins, PacketTable, VideoIndex
from streamflow.video.index.validation import check_index
from streamflow.video.pixels.picture import Orientation

FORMAT_VERSION = 3  # an index of another version is made again
_MOST_BYTES_A_BYTE = 64  # of index for a byte of video: every packet has at least one


def to_bytes(index: VideoIndex, key: str) -> bytes:
    blob = bytearray()

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            start = len(blob)
            blob.extend(value.tobytes())
            return {"dtype": value.dtype.str, "start": start, "count": len(value)}
        if is_dataclass(value):
            return {each.name: getattr(value, each.name) for each in fields(value)}
        return value.as_integer_ratio() if isinstance(value, Fraction) else value.hex()

    body = json.dumps(index, default=encode).encode() + b"\n" + blob
    return _header(key) + zlib.compress(body, 1)


def load(stored: bytes, key: str, file_size: int) -> VideoIndex:
    """Raise `ValueError` unless it is a sound index, of this version and this file."""

    def decode(value: dict[str, Any]) -> Any:
        return np.frombuffer(blob, value["dtype"], value["count"], value["start"]) if "dtype" in value else value

    header, newline, compressed = stored.partition(b"\n")
    if header + newline != _header(key):
        raise ValueError("the index is of another version or file")
    try:
        inflater = zlib.decompressobj()
        text, _, blob = inflater.decompress(compressed, 2**20 + _MOST_BYTES_A_BYTE * file_size).partition(b"\n")
        if not inflater.eof:
            raise ValueError("the index is cut short, or too long")
        values = json.loads(text, object_hook=decode)
        values["decoder"]["extradata"] = bytes.fromhex(values["decoder"]["extradata"])
        values["decoder"] = DecoderSetup(**values["decoder"])
        values["packets"] = PacketTable(**values["packets"])
        values["orientation"] = Orientation(*values["orientation"])
        values["losses"] = tuple(values["losses"])
        values["crop"] = None if values["crop"] is None else Margins(*values["crop"])
        values["time_base"] = Fraction(*values["time_base"])
        index = VideoIndex(**values)
    except (zlib.error, LookupError, TypeError, ArithmeticError, RecursionError, SyntaxError) as error:
        raise ValueError("the index is damaged") from error
    check_index(index, file_size)
    return index


def _header(key: str) -> bytes:
    # Another FFmpeg may split the same file into other packets.
    return f"streamflow index {FORMAT_VERSION} av {av.__version__} {key}\n".encode()
