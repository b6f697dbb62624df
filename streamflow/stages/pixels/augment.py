"""`augment`: other libraries' transforms, with their global random numbers seeded for each sample."""

import hashlib
import pickle
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import Workers, WorkerStep, check_workers
from streamflow.engine.spec import Spec
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import Array, Clip, as_tensor, holds_distances, is_array, twins_of
from streamflow.stages.checks import need_decoded
from streamflow.stages.pixels.work import transform_item
from streamflow.stages.user.advice import offer_function_advice
from streamflow.stages.user.attach import attached, clip_of
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.pixels.deep import is_depth

Change = Callable[[Any], Any] | FrameSettings  # a transform of the user's, or a run of pixel stages


def augment(transform: Callable[[Any], Any], *, workers: Workers = "auto", name: str | None = None) -> Pipeline:
    """Apply a transform of torchvision's, or of any other library, to each clip.

    Torch's, NumPy's and Python's global generators are seeded for each call from the seed, the epoch and the sample,
    so the result is the same with any workers, on any rank, and after a resume. It runs in worker processes, so the
    random numbers of your training loop are not disturbed. All cameras of a sample get the same draws, but depth
    beside colour is left alone. `geometry` can't follow a transform that moves pixels: use `crop` and `flip` for that.

    Args:
        transform: A function from a tensor `[T, C, H, W]`, of uint8 unless a stage has changed that, to another with
            as many frames. It may be a lambda. A generator that it keeps for itself is not seeded.
        workers: The number of processes, or "auto" for the fewest that keep up with your loop.
        name: The name in stats and errors.
    """
    if not callable(transform):
        raise UsageError(f"augment() takes a transform or a function, not a {type(transform).__name__}")
    check_workers(workers, "process")
    return Pipeline(Augment({None: (transform,)}, workers, name=name))


@dataclass(frozen=True, eq=False)
class Augment(Stage):
    kind = "augment"

    changes: dict[str | None, tuple[Change, ...]]  # by view. None stands for all the frames of a clip
    workers: Workers

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        if spec.batch:
            raise self.refuse("it works on clips, so it goes before batch()")
        if spec.scope:
            raise self.refuse("it runs in other processes, so it goes before to_device()")
        return spec.but(shape=spec.shape and (spec.shape[0], None, None, None))

    def identity(self, output: Spec) -> dict[str, Any]:
        return {
            str(view): [
                asdict(step.transform) for each in changes if isinstance(each, FrameSettings) for step in each.stages
            ]
            for view, changes in self.changes.items()
            if view is not None
        }

    def build(self, context: StageContext) -> list[Step]:
        import cloudpickle  # which also sends lambdas, and functions of a script or a notebook

        try:
            changes = cloudpickle.dumps(self.changes)
        except Exception as error:
            raise self.refuse(f"the transform can't be pickled for a worker process: {error}") from error
        offer_function_advice(context, self.changes)
        number = sum(stage.kind == self.kind for stage in context.earlier)
        step = WorkerStep(context, _Augmenting(changes, number), workers=self.workers, executor="process")
        return attached(context.input, step)


class _Augmenting(Work):
    label = "the transform"
    runs_user_code = True
    random = True

    def __init__(self, pickled: bytes, number: int) -> None:
        self._pickled = pickled
        self._number = number  # keeps the draws of two such stages apart
        self._changes: dict[str | None, tuple[Change, ...]] = {}

    def run(self, task: Task) -> Any:
        self._changes = self._changes or pickle.loads(self._pickled)
        clip = as_clip(task, "augment")
        if None in self._changes:
            clip = self._apply(clip, None, task)
            return clip if isinstance(task.value, Clip) else clip.frames
        geometries: dict[str, Any] = dict(clip._geometries or {})
        first = next(iter(geometries))
        for name in self._changes:
            assert name is not None
            cameras = {key.partition("/")[2]: clip.extras[key] for key in clip.pathways if key.startswith(f"{name}/")}
            view = Clip(clip.extras[name], path=clip.path, extras=cameras, pathways=tuple(cameras), depths=clip.depths)
            view = self._apply(view.replace(_geometry=geometries[name]), name, task)
            geometries[name], extras = view._geometry, clip.extras | cameras_of_view(name, view)
            clip = clip.replace(extras=extras, _geometries=geometries)
            if name == first:
                clip = clip.replace(frames=view.frames, extras=clip.extras | view.extras, _geometry=view._geometry)
        return clip

    def _apply(self, clip: Clip, view: str | None, task: Task) -> Clip:
        for at, change in enumerate(self._changes[view]):
            if isinstance(change, FrameSettings):
                clip = changed(clip, change, task)
                continue
            seed, twins = f"{task.seed}/augment/{self._number}/{view}/{at}", twins_of(clip)
            others = [key for key in clip.pathways if key in clip.extras and key not in twins]
            cameras = {
                key: _transformed(clip.extras[key], change, seed)
                for key in others
                if not is_depth(clip.extras[key], clip.frames) and not holds_distances(clip, key)
            }
            clip = clip.replace(frames=_transformed(clip.frames, change, seed), extras=clip.extras | cameras)
        return clip


def _transformed(frames: Array, transform: Callable[[Any], Any], seed: str) -> Array:
    import torch

    number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little")
    random.seed(number)
    np.random.seed(divmod(number, 2**32))
    torch.default_generator.manual_seed(number >> 1)
    # Always a copy: views may share their frames, and a transform may work in place.
    result = transform(as_tensor(frames).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format))
    if not is_array(result) or result.ndim != 4 or len(result) != len(frames):
        found = list(result.shape) if is_array(result) else f"a {type(result).__name__}"
        raise UsageError(f"the transform must give a tensor [{len(frames)}, C, H, W], not {found}")
    return np.asarray(as_tensor(result).detach().permute(0, 2, 3, 1).contiguous())


def as_clip(task: Task, stage: str) -> Clip:
    item = task.value
    frames = item.frames if isinstance(item, Clip) else item
    if not is_array(frames) or frames.ndim != 4:
        found = f"an array of {list(frames.shape)}" if is_array(frames) else f"a {type(frames).__name__}"
        raise UsageError(f"{stage}() takes a Clip, or an array [T, H, W, C], not {found}")
    return item if isinstance(item, Clip) else clip_of(frames, task.row)


def changed(clip: Clip, stages: FrameSettings, task: Task) -> Clip:
    return transform_item(clip, stages, task, defaultdict(float)).value  # type: ignore[no-any-return]


def cameras_of_view(name: str, view: Clip) -> dict[str, Array]:
    """Return the extras that hold a view: its first camera by the view's name, and the others below that."""
    others = [key for key in view.pathways if key in view.extras and key not in twins_of(view)]
    return {name: view.frames} | {f"{name}/{key}": view.extras[key] for key in others}
