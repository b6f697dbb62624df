"""What the frames of every clip should look like."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from streamflow.errors import check_choice
from streamflow.video.cache.frames import FrameCache
from streamflow.video.pixels.convert import COLORS
from streamflow.video.pixels.deep import DEEP_COLORS
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.plan import PixelPlan, PixelStage
from streamflow.video.sound.reading import SoundFormat

ALL_COLORS = (*COLORS, *DEEP_COLORS)

_KEPT_PLANS = 256


@dataclass(frozen=True, eq=False)
class FrameSettings:
    """The colour, the decoder, and the pixel stages, of which the first `cached_stages` come before the cache."""

    color: str = "rgb"
    backend: str = "pyav"
    quality: str = "exact"
    hdr: str = "auto"
    stream: int = 0
    audio: SoundFormat | None = None
    stages: tuple[PixelStage, ...] = ()
    cache: FrameCache | None = None
    cache_name: str = ""
    cached_stages: int = 0
    records_placement: bool = False
    keeps_original: bool = False
    views: tuple[tuple[str, tuple[PixelStage, ...]], ...] = ()  # by name, the stages of each after `stages`. No cache
    _fixed_plans: dict[Canvas, tuple[PixelPlan | None, PixelPlan]] = field(default_factory=dict, init=False, repr=False)
    _of_cameras: dict[Any, "FrameSettings"] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def channels(self) -> int:
        return 1 if self.color in ("gray", "gray16") else 3

    @cached_property
    def dtype(self) -> Any:
        return np.uint16 if self.color in DEEP_COLORS else np.uint8

    @property
    def only_for_files(self) -> str | None:
        """The first option in use that needs a file, decoded on the CPU."""
        uses = {
            repr(self.color): self.color in DEEP_COLORS,
            "stream=": self.stream,
            "audio=": self.audio,
        }
        return next((option for option, used in uses.items() if used), None)

    @cached_property
    def of_views(self) -> dict[str, "FrameSettings"]:
        """The settings that make each view. Only the first gives the clip more than frames."""
        settings: dict[str, FrameSettings] = {}
        for name, stages in self.views:
            own = replace(self, stages=(*self.stages, *(stage._replace(view=f"/{name}") for stage in stages)), views=())
            settings[name] = replace(own, records_placement=False, keeps_original=False) if settings else own
        return settings

    @cached_property
    def stages_in_effect(self) -> tuple[PixelStage, ...]:
        return self.stages_for_depth() if self.color == "gray16" else self.stages

    def for_camera(self, color: str | None, stream: int | None) -> "FrameSettings":
        """Return the settings for a sample's further camera, which gives frames alone."""
        check_choice("a camera's color", color := color or self.color, ALL_COLORS)
        if (color, stream) not in self._of_cameras:
            own = replace(self, color=color, stream=self.stream if stream is None else stream, audio=None)
            own = replace(own, records_placement=False, keeps_original=False)
            if color == "gray16" != self.color:
                views = [
                    (name, FrameSettings(stages=stages).stages_for_depth(beside_color=True))
                    for name, stages in self.views
                ]
                own = replace(own, stages=self.stages_for_depth(beside_color=True), views=tuple(views))
            self._of_cameras[color, stream] = own
        return self._of_cameras[color, stream]

    def stages_for_depth(self, *, beside_color: bool = False) -> tuple[PixelStage, ...]:
        """Return the stages with the nearest pixel, since a blend of two depths is a place where nothing is.

        An interpolation that the user has named stays, unless it was meant for the colour camera beside this one.
        """
        return tuple(
            stage._replace(transform=replace(stage.transform, interpolation="nearest"))  # type: ignore[call-arg]
            if stage.transform.scales and (beside_color or not stage.transform.blends_depth)
            else stage
            for stage in self.stages
        )

    def plans(self, canvas: Canvas, seed: str) -> tuple[PixelPlan | None, PixelPlan]:
        """Return the plan of the stages before the cache, if there is one, and that of the other stages."""
        if known := self._fixed_plans.get(canvas):
            return known
        stages = self.stages_in_effect
        to_cache = PixelPlan(stages[: self.cached_stages], canvas, seed) if self.cache else None
        plans = to_cache, PixelPlan(stages[self.cached_stages :], to_cache.result if to_cache else canvas, seed)
        if len(self._fixed_plans) < _KEPT_PLANS and not any(stage.transform.random for stage in self.stages):
            self._fixed_plans[canvas] = plans
        return plans
