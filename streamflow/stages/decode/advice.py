"""What to do when decoding, a stage that is fused into it, or fetching for it is the bottleneck."""

from dataclasses import dataclass
from typing import Self

from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Action, Advice, Cause, Change
from streamflow.engine.stats.evidence import waits_for_storage
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.engine.stats.remedies import advise_on_workers
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.pixels.deep import DEEP_COLORS
from streamflow.video.request import DecodedClip

_WASTEFUL = 6  # frames decoded per frame delivered. Prepared videos still need up to 4
_PREPARED_PIXELS = 256 * 456
_OVERSIZED = 3  # times the pixels that are needed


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

    def __call__(self, stage: StageStats, stats: PipelineFigures) -> Advice:
        head = stats[stage.segment]
        changes = list(advise_on_workers(head, stats).changes)
        if waits_for_storage(head, stats):
            return Advice(Cause.STORAGE, stage.name, (*changes, *[Change(Action.COPY, head.name)] * self.may_prepare))
        decoded = head.tallies.get("frames_decoded", 0)
        if decoded and head.frames:
            needed = max(_PREPARED_PIXELS, head.bytes / head.frames / self.pixel_bytes)
            oversized = self.scales and head.tallies.get("pixels_decoded", 0) / decoded > _OVERSIZED * needed
            if (decoded / head.frames > _WASTEFUL or oversized) and self.may_prepare and head.cache_hit_share is None:
                changes.append(Change(Action.PREPARE, head.name))
            if self.may_cache:
                changes.append(Change(Action.CACHE, head.name))
        return Advice(Cause.DECODING, stage.name, tuple(changes))


def advise_on_fetching(stage: StageStats, stats: PipelineFigures) -> Advice:
    serving = stats.stages[0].role == "arrivals"
    return Advice(Cause.STORAGE, stage.name, () if serving else (Change(Action.COPY, stage.name),))
