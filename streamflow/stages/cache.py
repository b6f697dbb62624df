"""`cache`, which compiles into the decoder's call."""

import os
from dataclasses import dataclass

from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.worker_step import Call
from streamflow.stages.decode.work import DecodeWork
from streamflow.video.cache.frames import FrameCache
from streamflow.video.pixels.geometry import Crop


def cache(folder: str | os.PathLike[str], *, max_bytes: int = 20 * 2**30, name: str | None = None) -> Pipeline:
    """Keep the frames that `decode` and the pixel stages before this one made, in at most `max_bytes` of `folder`."""
    return Pipeline(Cache(FrameCache(folder, max_bytes), name))


@dataclass(eq=False)
class Cache(Stage):
    kind = "cache"

    store: FrameCache
    name: str | None

    def compile(self, plan: Plan) -> None:
        call = plan.steps[-1]
        if not isinstance(call, Call) or not isinstance(work := call.work, DecodeWork):
            raise plan.refuse("only decode() and fixed pixel stages may come before it. Put your own stages after it")
        if plan.notes.get("decodes pictures"):
            raise plan.refuse("a live source never shows a frame twice, so there is nothing to cache")
        if work.look.cache is not None:
            raise plan.refuse("there is a cache before it already")
        for stage in work.look.stages:
            if stage.transform.random or (isinstance(stage.transform, Crop) and stage.transform.mode == "three"):
                raise plan.refuse(f"{stage.name!r} differs from clip to clip, so it must come after the cache")
        if work.look.keeps_original:
            raise plan.refuse("it doesn't store the originals that keep_original=True asks for")
        work.look.cache, work.look.cached_stages = self.store, len(work.look.stages)
        work.look.cache_name = call.fuse(plan)
