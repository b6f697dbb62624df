"""Which bytes of a file some frames need, so that a remote file can fetch those and no others."""

from streamflow.video.decode.runs import FrameNumbers, plan_runs, wanted_frames
from streamflow.video.index.model import VideoIndex

_PACKETS_AHEAD = 8  # past the last frame's own, to push it out of a decoder that is not drained


def byte_spans(index: VideoIndex, numbers: FrameNumbers, *, final: bool = True) -> list[tuple[int, int]]:
    """Return the offset and length of each run of packets, or nothing if only a demuxer can find them."""
    table, wanted = index.packets, wanted_frames(numbers)
    if not table.direct or not len(wanted) or wanted[-1] >= len(index):
        return []
    parts = [slice(0, 1)] if index.decoder.needs_first_packet else []
    for run in plan_runs(index, wanted, final=final):
        parts.append(slice(run.start, run.end + 1 + (0 if run.drains else _PACKETS_AHEAD)))
    spans = []
    for part in parts:
        offsets, sizes = table.offsets[part], table.sizes[part]
        spans.append((start := int(offsets.min()), int((offsets + sizes).max()) - start))
    return spans
