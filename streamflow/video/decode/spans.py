"""Which bytes of a file some frames need, so that a remote file can fetch those and no others."""

import numpy as np
from numpy.typing import NDArray

from streamflow.video.index.model import VideoIndex

_PACKETS_AHEAD = 8  # past the last frame's own, to push it out of a decoder that is not drained
_MOST_BRIDGED = 4  # packets between two runs that a decoder would go through, and not seek


def byte_spans(index: VideoIndex, numbers: NDArray[np.int64], *, final: bool = True) -> list[tuple[int, int]]:
    """Return the offset and length of each run of packets, or nothing if only a demuxer can find them."""
    table, wanted = index.packets, np.unique(numbers[numbers >= 0])
    if not table.direct or not len(wanted) or wanted[-1] >= len(index):
        return []
    firsts = index.key_packets[index.keyframes.searchsorted(wanted, "right") - 1].tolist()
    lasts = np.maximum.accumulate(index.frame_packets[wanted]).tolist()
    runs = [[0, 0]] if index.decoder.needs_first_packet else []
    for first, last in zip(firsts, lasts, strict=True):
        last += 0 if index.from_timestamps else _PACKETS_AHEAD
        if runs and first <= runs[-1][1] + _MOST_BRIDGED:
            runs[-1][1] = last
        else:
            runs.append([first, last])
    runs[-1][1] += _PACKETS_AHEAD if index.from_timestamps and not final else 0
    spans = []
    for first, last in runs:
        offsets, sizes = table.offsets[first : last + 1], table.sizes[first : last + 1]
        spans.append((start := int(offsets.min()), int((offsets + sizes).max()) - start))
    return spans
