"""The bound that `Pipeline.configure` states, on 4K input."""

import sys
import time

import av
import numpy as np
import psutil
import pytest

import streamflow as sf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory out among processes")

MIB = 2**20
HEIGHT, WIDTH = 2160, 3840
CLIP = HEIGHT * WIDTH * 3
BATCH = 2 * CLIP
MAX_BYTES, WORKERS = 32 * MIB, 2
DECODER = 4 * HEIGHT * WIDTH * 3 // 2  # this file has one reference frame
PROCESS = 70 * MIB


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("4k") / "a.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"preset": "ultrafast"})
        stream.height, stream.width = HEIGHT, WIDTH
        for shade in range(4):
            planes = np.full((HEIGHT * 3 // 2, WIDTH), 60 + shade, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode(None))
    return path


def used_bytes():
    own = psutil.Process()
    return sum(process.memory_full_info().pss for process in [own, *own.children()])


def stage_bound(workers, item):
    return 3 * MAX_BYTES + (workers + 2) * item


@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "later", "bound"),
    [
        ("thread", None, 0),
        ("process", sf.resize(HEIGHT, WIDTH) | sf.batch(2), WORKERS * PROCESS + 2 * BATCH),
        ("thread", sf.map(lambda clip: clip.frames.copy()), stage_bound(1, 2 * CLIP)),
    ],
    ids=["clips", "batches from processes", "a map"],
)
def test_an_idle_consumer_holds_memory_at_the_bound(executor, later, bound, video):
    pipeline = sf.clips([video] * 100, 1) | sf.decode(workers=WORKERS, executor=executor)  # 10 GB in all
    bound += stage_bound(WORKERS, CLIP) + 2 * WORKERS * DECODER
    before = used_bytes()
    with (pipeline | later if later else pipeline).configure(max_bytes=MAX_BYTES) as pipeline:
        items = iter(pipeline)
        next(items)
        busy_s = None
        while busy_s != (busy_s := pipeline.stats()["decode"].busy_s):
            time.sleep(0.5)
        assert 2 * CLIP < used_bytes() - before < bound
        assert pipeline.stats()["decode"].items < 20
