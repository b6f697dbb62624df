import os
import subprocess
import sys

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.runtime.buffers import lease_of
from streamflow.engine.workers.process.shared_memory import SharedBuffers
from tests.engine import functions

pytestmark = pytest.mark.usefixtures("no_leaks")


def test_workers_outlive_an_epoch():
    with sf.source(range(20)) | sf.map(functions.own_pid, executor="process") as pipeline:
        pids = set(pipeline) | set(pipeline)
    assert len(pids) == 1
    assert os.getpid() not in pids


@pytest.mark.slow
def test_frames_pass_through_shared_memory_and_stay_right_while_held():
    stages = sf.map(functions.picture, 2, "process") | sf.map(functions.invert, 2, "process")
    with sf.source(range(40)) | stages as pipeline:
        frames = list(pipeline) + list(pipeline)
    assert all(isinstance(lease_of(frame).owner, SharedBuffers) for frame in frames)
    assert [np.unique(frame).tolist() for frame in frames] == [[255 - number] for number in range(40)] * 2


@pytest.mark.slow
def test_buffers_are_used_again_once_their_views_die():
    with sf.source(range(200)) | sf.map(functions.picture, executor="process") as pipeline:
        assert len({frame.ctypes.data for frame in pipeline}) < 100


@pytest.mark.parametrize(
    ("items", "function", "message"),
    [
        ([1], lambda number: number, "<lambda> can't be pickled"),
        ([lambda: None], functions.double, "the item can't be pickled"),
        ([1], functions.unpicklable, "the result can't be pickled"),
    ],
)
def test_what_cannot_be_pickled_is_named(items, function, message):
    with pytest.raises(sf.UsageError, match=message):
        list(sf.source(items) | sf.map(function, executor="process"))


_UNDER_A_LIMIT = """
import resource, sys, numpy as np, psutil, streamflow as sf
limit = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
with sf.source([100_000, 2_000_000] * 200) | sf.map(np.ones, executor="process") as pipeline:
    pipeline.configure(max_bytes=2**20)
    print(sum(len(ones) for _, ones in zip(range(6), pipeline)))
    try:
        held = list(pipeline)
    except (sf.StreamflowError, MemoryError) as error:
        print("refused")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_workers_run_under_a_limit_on_address_space_and_say_when_it_is_reached():
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    result = subprocess.run([sys.executable, "-c", _UNDER_A_LIMIT], capture_output=True, text=True, env=environment)
    assert result.stdout == "6300000\nrefused\n", result.stderr
