"""An index on disk: a header line, then, compressed with a checksum, a line of JSON and the arrays it points into.

Version 1 is laid out alike. But its scan didn't check the container's structure or read its crop, and could take low
memory or Ctrl-C for the end of the file, so such an index is checked against its file before it is used.
"""

import json
import zlib
from dataclasses import is_dataclass
from typing import Any

import av
import numpy as np

from streamflow.video.index.model import DecoderSetup, Margins, PacketTable, VideoIndex
from streamflow.video.index.validation import check_index
from streamflow.video.pixels.picture import Orientation

FORMAT_VERSION = 2
_MOST_BYTES_A_BYTE = 64  # of index for a byte of video: every packet has at least one


def to_bytes(index: VideoIndex, key: str) -> bytes:
    blob = bytearray()

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            start = len(blob)
            blob.extend(value.tobytes())
            return {"dtype": value.dtype.str, "start": start, "count": len(value)}
        return vars(value) if is_dataclass(value) else value.hex()

    body = json.dumps(index, default=encode).encode() + b"\n" + blob
    return _header(FORMAT_VERSION, key) + zlib.compress(body, 1)


def from_bytes(stored: bytes, key: str, file_size: int) -> tuple[int, VideoIndex]:
    """Return the format's version and the index. Raise `ValueError` unless it is a sound one, of this file."""

    def decode(value: dict[str, Any]) -> Any:
        return np.frombuffer(blob, value["dtype"], value["count"], value["start"]) if "dtype" in value else value

    header, newline, compressed = stored.partition(b"\n")
    try:
        version = {_header(each, key): each for each in (1, FORMAT_VERSION)}[header + newline]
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
        values["crop"] = None if values.get("crop") is None else Margins(*values["crop"])
        index = VideoIndex(**values)
    except (zlib.error, LookupError, TypeError, OverflowError, RecursionError, SyntaxError) as error:
        raise ValueError("the index is damaged, or of another version") from error
    check_index(index, file_size)
    return version, index


def _header(version: int, key: str) -> bytes:
    # Another FFmpeg may split the same file into other packets.
    return f"streamflow index {version} av {av.__version__} {key}\n".encode()
