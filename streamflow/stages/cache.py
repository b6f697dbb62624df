"""`cache`, whose work the decoder does."""

import os
from dataclasses import dataclass

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.spec import Spec
from streamflow.video.cache.frames import FrameCache


def cache(folder: str | os.PathLike[str], *, max_bytes: int = 20 * 2**30, name: str | None = None) -> Pipeline:
    """Keep the frames that `decode` and the pixel stages before this one made, in at most `max_bytes` of `folder`."""
    return Pipeline(Cache(FrameCache(folder, max_bytes), name=name))


@dataclass(frozen=True, eq=False)
class Cache(Stage):
    kind = "cache"

    store: FrameCache

    def describe(self, spec: Spec) -> Spec:
        return spec

    def build(self, context: StageContext) -> list[Step]:
        raise AssertionError("a cache is always fused into decode()")
