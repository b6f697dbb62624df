"""What the frames of every clip should look like."""

from dataclasses import dataclass, field, replace

from streamflow.video.cache.frames import FrameCache
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.plan import PixelPlan, PixelStage

_KEPT_PLANS = 256


@dataclass(frozen=True, eq=False)
class FrameSettings:
    """The colour, the decoder, and the pixel stages, of which the first `cached_stages` come before the cache."""

    color: str = "rgb"
    backend: str = "pyav"
    quality: str = "exact"
    stages: tuple[PixelStage, ...] = ()
    cache: FrameCache | None = None
    cache_name: str = ""
    cached_stages: int = 0
    records_placement: bool = False
    keeps_original: bool = False
    _fixed_plans: dict[Canvas, tuple[PixelPlan | None, PixelPlan]] = field(default_factory=dict, init=False, repr=False)

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3

    def stages_by_nearest(self) -> tuple[PixelStage, ...]:
        """Return the stages for a depth camera, in which a blend of two depths would be a place where nothing is."""
        return tuple(
            stage._replace(transform=replace(stage.transform, interpolation="nearest"))  # type: ignore[type-var]
            if stage.transform.scales
            else stage
            for stage in self.stages
        )

    def plans(self, canvas: Canvas, seed: str) -> tuple[PixelPlan | None, PixelPlan]:
        """Return the plan of the stages before the cache, if there is one, and that of the other stages."""
        if known := self._fixed_plans.get(canvas):
            return known
        to_cache = PixelPlan(self.stages[: self.cached_stages], canvas, seed) if self.cache else None
        plans = to_cache, PixelPlan(self.stages[self.cached_stages :], to_cache.result if to_cache else canvas, seed)
        if len(self._fixed_plans) < _KEPT_PLANS and not any(stage.transform.random for stage in self.stages):
            self._fixed_plans[canvas] = plans
        return plans
