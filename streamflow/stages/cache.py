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
    """Keep the frames that `decode` and the pixel stages before this one made, so that later epochs decode nothing.

    Frames are kept raw, by video and frame number, so other clips of a video hit too, also in other jobs. They are
    the very pixels that decoding gives, and each is checked against its checksum when it is read. The key covers
    the file's identity and the stages before the cache. Random stages and your own go after it.

    A clip that misses stores its own frames. With random sampling it stores others too, since the next epoch will
    want those: all of a video of up to 4,096 frames, and otherwise twice what the miss had to decode and a share that
    falls with the video's length. With `sampling="keyframe"`, only clips that start at keyframes are stored.

    Once `max_bytes` is spent, frames in use stay and new ones aren't stored. So a cache that holds a third of the
    frames serves a third of a shuffled epoch. Frames give way only if their file has changed, if no job has used their
    settings since this stage was made, or if nobody has read them for a day. Lowering `max_bytes` removes nothing.

    A kill, a full or read-only disk, or a damaged or deleted file only costs decoding again. Frames near damage in a
    video are never stored, so that its warning always comes. To clear the cache, delete the folder, even while in use.

    It needs Linux or macOS, and is meant for a local disk. On a network disk the bound holds only with `flock`, and
    deleting files from another machine can crash a process that has them mapped. Mapped frames count towards a
    process's resident memory, though all processes share them.

    Args:
        folder: Where the frames are kept. Give each dataset its own if you switch between them within a day.
        max_bytes: The bound of the whole folder, across every thread, rank and job that uses it.
        name: The name in stats and errors.
    """
    return Pipeline(Cache(FrameCache(folder, max_bytes), name=name))


@dataclass(frozen=True, eq=False)
class Cache(Stage):
    kind = "cache"

    store: FrameCache

    def describe(self, spec: Spec) -> Spec:
        return spec

    def build(self, context: StageContext) -> list[Step]:
        raise AssertionError("a cache is always fused into decode()")
