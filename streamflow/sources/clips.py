"""`clips`: independent clips, in an order that is fixed before any is decoded."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Apply, Step
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_choice, check_count, check_positive
from streamflow.sources.dataset.catalog import find_videos
from streamflow.sources.dataset.labels import Classes
from streamflow.sources.dataset.sampled import SampledVideos
from streamflow.sources.epoch import Clips
from streamflow.sources.sharding import ShardOption, check_shard
from streamflow.video.io.inputs import is_video
from streamflow.video.request import ClipRequest
from streamflow.video.sampling import Mode, Sampler, WhenShort


def clips(
    videos: Any = None,
    frames: int = 16,
    stride: int = 1,
    *,
    fps: float | None = None,
    sampling: Mode = "sequential",
    step: int | None = None,
    tail: Literal["pad", "drop"] = "pad",
    clips_per_video: int = 1,
    when_short: WhenShort = "pad",
    shuffle: bool = False,
    group_size: int = 8,
    seed: int = 0,
    shard: ShardOption = "auto",
    classes: Classes | None = None,
    name: str | None = None,
) -> Pipeline:
    """A source of clips of `frames` frames, every `stride`th or `fps` a second, from a file, folder, glob or manifest.

    `step` and `tail` are for "sequential" sampling, and `clips_per_video` is for the others. `shuffle` mixes the
    files, and then the clips within each `group_size` files. With no `videos` this is a stage for `serve()`, which
    takes one clip of each video that it is given.
    """
    check_choice("sampling", sampling, get_args(Mode))
    check_choice("when_short", when_short, get_args(WhenShort))
    check_choice("tail", tail, ("pad", "drop"))
    count = check_count("clips_per_video", clips_per_video)
    sampler = make_sampler(frames, stride, fps, mode=sampling, clips_per_video=count, when_short=when_short)
    if sampling == "sequential" and count != 1:
        raise UsageError('sampling="sequential" reads every clip: for clips_per_video use "spaced" or "random"')
    if sampling != "sequential" and (step is not None or tail != "pad"):
        raise UsageError('step and tail are for sampling="sequential"')
    if sampling == "uniform" and (stride != 1 or fps is not None):
        raise UsageError('sampling="uniform" spreads the frames over the whole video, so it takes no stride or fps')
    seed = check_count("seed", seed, least=0)
    if videos is None:
        if sampling == "sequential" or count != 1:
            raise UsageError('with no videos, clips() takes one clip of each: choose a sampling such as "uniform"')
        return Pipeline(ClipOfEach(sampler, seed, name=name))
    step = sampler.frames * sampler.stride if step is None else check_count("step", step)
    options = step, tail == "pad", bool(shuffle), check_count("group_size", group_size), seed, check_shard(shard)
    return Pipeline(
        Clips(SampledVideos(find_videos(videos, classes=classes), sampler, origin=videos), *options, name=name)
    )


@dataclass(frozen=True, eq=False)
class ClipOfEach(Stage):
    kind = "clips"

    sampler: Sampler
    seed: int

    def describe(self, spec: Spec) -> Spec:
        gaps = "these clips don't follow each other, since clips() takes one of each video"
        return spec.but(item=ClipRequest, shape=None, seed=f"{self.seed}/{spec.seed}", gaps=gaps)

    def identity(self, output: Spec) -> dict[str, Any]:
        return {**asdict(self.sampler), "seed": self.seed}

    def build(self, context: StageContext) -> list[Step]:
        return [Apply(context.counters, lambda item: ClipRequest(item, self.sampler) if is_video(item) else item)]


def make_sampler(frames: int, stride: int, fps: float | None, **options: Any) -> Sampler:
    fps = None if fps is None else check_positive("fps", fps)
    if fps is not None and stride != 1:
        raise UsageError("give stride or fps, not both")
    return Sampler(check_count("frames", frames), stride=check_count("stride", stride), fps=fps, **options)
