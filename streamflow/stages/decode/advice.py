"""What to do when decoding, a stage that is fused into it, or fetching for it is the bottleneck."""

from dataclasses import dataclass
from typing import Self

from streamflow.engine.spec import Spec
from streamflow.engine.stats.diagnosis import waits_for_storage
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.engine.stats.findings import Cause, Finding
from streamflow.engine.stats.remedies import advise_on_workers
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.pixels.deep import DEEP_COLORS
from streamflow.video.request import DecodedClip

_WASTEFUL = 6  # frames decoded per frame delivered. Prepared videos still need up to 4
_PREPARED_PIXELS = 256 * 456
_OVERSIZED = 3  # times the pixels that are needed

_FEW_FILES = "Too few files are read at once to share out, so what more workers would gain is uncertain."
_NO_CORES = "The cores are busy, so more workers will not help."
_COPY = "Copy the videos to a local disk."


@dataclass(frozen=True)
class DecodeAdvice:
    may_prepare: bool
    may_cache: bool
    scales: bool
    pixel_bytes: int

    @classmethod
    def of(cls, frames: FrameSettings, spec: Spec) -> Self:
        # Uploads and cameras' frames are seen once. Both remedies store 8 bits.
        stored = not spec.serving and spec.item is not DecodedClip and frames.color not in DEEP_COLORS
        scales = any(stage.transform.scales for stage in frames.stages)
        may_prepare = stored and not frames.keeps_original
        return cls(may_prepare, may_prepare and frames.cache is None, scales, frames.channels)

    def __call__(self, stage: StageStats, stats: PipelineFigures) -> Finding:
        head = stats[stage.segment]
        by_workers = advise_on_workers(head, stats)
        steps = list(by_workers.steps)
        if head.executor == "inline":
            steps = [step.replace("workers=", 'executor="thread" and workers=') for step in steps]
        if waits_for_storage(head, stats):
            reason = "Storage is slow: its workers spend most of their time waiting for files."
            return Finding(Cause.STORAGE, reason, (*steps, *[_COPY] * self.may_prepare))
        reasons = [] if steps else [_FEW_FILES if by_workers.cause is Cause.SERIAL else _NO_CORES]
        decoded = head.tallies.get("frames_decoded", 0)
        if decoded and head.frames:
            waste, pixels = decoded / head.frames, head.tallies.get("pixels_decoded", 0) / decoded
            needed = max(_PREPARED_PIXELS, head.bytes / head.frames / self.pixel_bytes)
            oversized = self.scales and pixels > _OVERSIZED * needed
            reasons += [f"It decodes {waste:.0f} frames for each one delivered."] * (waste > _WASTEFUL)
            reasons += ["The videos are much larger than the frames that it delivers."] * oversized
            if (waste > _WASTEFUL or oversized) and self.may_prepare and head.cache_hit_share is None:
                steps.append("Re-encode the videos with `streamflow prepare`.")
            if self.may_cache:
                size = f"{head.bytes / head.frames / 1e3:,.0f} kB"
                steps.append(f"Add cache(), if the frames fit on disk at {size} each: it helps from the second epoch.")
            elif head.cache_hit_share is not None and head.cache_hit_share < 0.9:
                reasons.append("The cache lacks frames: it is still filling, or its max_bytes is too small.")
        return Finding(Cause.DECODING, " ".join(reasons) or "Cores are free for it.", tuple(steps))


def advise_on_fetching(stage: StageStats, stats: PipelineFigures) -> Finding:
    serving = stats.stages[0].role == "arrivals"
    return Finding(Cause.STORAGE, "The server or the network is slow.", () if serving else (_COPY,))
