"""`views`: several versions of each decoded clip."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline, stages_of
from streamflow.engine.plan import Stage, describe
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import AUDIO, AUDIO_VALID, ORIGINAL, Clip
from streamflow.stages.checks import need_decoded
from streamflow.stages.pixels.augment import Augment, Change, as_clip, cameras_of_view, changed
from streamflow.stages.pixels.stage import PixelTransform
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.pixels.geometry import ResizeToBucket
from streamflow.video.pixels.plan import OFFSET, SCALE, PixelStage
from streamflow.video.request import VIEW

_TAKEN = (AUDIO, AUDIO_VALID, ORIGINAL, SCALE, OFFSET, VIEW)


def views(**pieces: Pipeline) -> Pipeline:
    """Make several versions of each clip from one decode, each with random draws of its own.

    Each view is `extras[its name]`, and follows the batch's layout and `normalize`. `frames` is the first view, and
    `geometries[its name]` leads from the source picture to it. Each further camera of a sample is in
    `extras["view/camera"]`. No pixel stage or cache may follow: put those before it, or into the views.

    Args:
        **pieces: For each name, a line of `resize`, `crop`, `flip` and `augment`, such as
            `sf.crop(224, 224, "random_resized") | sf.flip()`.
    """
    if not pieces:
        raise UsageError('views() needs at least one, as in views(first=crop(224, 224, "random"), second=…)')
    first: dict[str, tuple[PixelTransform, ...]] = {}
    later: dict[str | None, tuple[Change, ...]] = {}
    augments: list[Augment] = []
    for name, piece in pieces.items():
        if name in _TAKEN:
            raise UsageError(f"a view can't be named {name!r}, which is a key of its own in extras")
        stages = _checked(name, piece)
        first[name] = tuple(itertools.takewhile(lambda stage: isinstance(stage, PixelTransform), stages))  # type: ignore[arg-type]
        if rest := _as_changes(name, stages)[bool(first[name]) :]:
            later[name] = rest
            augments += [stage for stage in stages if isinstance(stage, Augment)]
    if not later:
        return Pipeline(Views(first))
    counts = [stage.workers for stage in augments if stage.workers != "auto"]
    return Pipeline(Views(first), Augment(later, max(counts) if counts else "auto"))


def _checked(name: str, piece: Any) -> tuple[Stage, ...]:
    stages = stages_of(piece) if isinstance(piece, Pipeline) else (piece,)
    for stage in stages:
        if isinstance(stage, Augment) and None in stage.changes:
            continue
        if not isinstance(stage, PixelTransform):
            raise UsageError(f"view {name!r} may have only resize(), crop(), flip() and augment(), not {piece!r}")
        if stage.views > 1 or stage.keeps_original or isinstance(stage.transform, ResizeToBucket):
            raise UsageError(f'view {name!r} can\'t have mode="three", buckets or keep_original: put those before it')
    return stages


def _as_changes(name: str, stages: Iterable[Any]) -> tuple[Change, ...]:
    """Return the transforms, and between them each run of pixel stages as one change."""
    changes: list[Change] = []
    draws = Counter[str]()
    for of_pixels, run in itertools.groupby(stages, lambda stage: isinstance(stage, PixelTransform)):
        if not of_pixels:
            changes += [stage.changes[None][0] for stage in run]
            continue
        steps = []
        for stage in run:
            draws[stage.kind] += stage.transform.random
            steps.append(PixelStage(Views.kind, stage.transform, draws[stage.kind], f"/{name}"))
        changes.append(FrameSettings(stages=tuple(steps)))
    return tuple(changes)


@dataclass(frozen=True, eq=False)
class Views(Stage):
    """Makes each view as far as its first `augment`."""

    kind = "views"

    pieces: dict[str, tuple[PixelTransform, ...]]

    @property
    def settings(self) -> dict[str, FrameSettings]:
        runs = {name: _as_changes(name, stages) for name, stages in self.pieces.items()}
        return {name: run[0] if run else FrameSettings() for name, run in runs.items()}  # type: ignore[misc]

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        if spec.batch:
            raise self.refuse("it works on clips, so it goes before batch()")
        first = describe(next(iter(self.pieces.values())), spec)
        return spec.but(item=Clip, shape=first[-1].output.shape if first else spec.shape, views=tuple(self.pieces))

    def identity(self, output: Spec) -> dict[str, Any]:
        pieces = [[name, *(stage.identity(output) for stage in stages)] for name, stages in self.pieces.items()]
        return {"views": pieces}

    def build(self, context: StageContext) -> list[Step]:
        return [WorkerStep(context, _MakeViews(self.settings), workers="auto")]


class _MakeViews(Work):
    """For frames that are converted already. Straight after `decode`, its workers draw the views themselves."""

    label = "making views"
    random = True

    def __init__(self, settings: dict[str, FrameSettings]) -> None:
        self._settings = settings

    def run(self, task: Task) -> Clip:
        clip = as_clip(task, "views")
        if taken := [name for name in self._settings if name in clip.extras]:
            raise UsageError(f"a view can't be named {taken[0]!r}, which is in extras already")
        made = {name: changed(clip, own, task) for name, own in self._settings.items()}
        first = next(iter(made.values()))
        extras = {key: frames for name, view in made.items() for key, frames in cameras_of_view(name, view).items()}
        geometries = {name: view._geometry for name, view in made.items()}
        return first.replace(extras=first.extras | extras, pathways=(*first.pathways, *extras), _geometries=geometries)
