"""Work on the GPU sees its whole input, and no memory is reused before its last reader is done.

Slow kernels keep the GPU far behind the host, so that a missing wait gives wrong numbers.
"""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import streamflow as sf

pytestmark = pytest.mark.usefixtures("gpu", "no_leaks")

COUNT = 24
CYCLES = 4_000_000  # about 2 ms


def numbered(dtype=np.float32):
    """Item n is a clip's worth of the number n."""
    return sf.source([np.full((2, 128, 128, 3), number, dtype) for number in range(COUNT)]) | sf.to_device("cuda")


def slow_copy(tensor):
    """Queue a copy that reads its input late, and holds a wrong value until then."""
    result = torch.full_like(tensor, -1)
    torch.cuda._sleep(CYCLES)
    return result.copy_(tensor)


async def slow_copy_after_a_pause(tensor):
    await asyncio.sleep(0)
    return slow_copy(tensor)


def slow_rows(tensor):
    yield slow_copy(tensor)


class SlowClips:
    def __call__(self, clip):
        return clip.replace(frames=slow_copy(clip.frames))


def as_clips():
    return sf.map(sf.Clip, executor="inline")


def as_frames():
    return sf.map(lambda clip: clip.frames, executor="inline")


def unchanged_by_normalize():
    return sf.normalize(0, 1 / 255)


STAGES = {
    "copy alone": lambda pool: sf.map(lambda tensor: tensor),
    "map": lambda pool: sf.map(slow_copy),
    "map on four threads": lambda pool: sf.map(slow_copy, workers=4) | sf.map(slow_copy, workers=4),
    "map on an executor": lambda pool: sf.map(slow_copy, executor=pool),
    "inline map, then map": lambda pool: sf.map(slow_copy, executor="inline") | sf.map(torch.clone),
    "async map, then map": lambda pool: sf.map(slow_copy_after_a_pause, workers=2) | sf.map(torch.clone),
    "flat_map": lambda pool: sf.flat_map(slow_rows),
    "stateful": lambda pool: as_clips() | sf.stateful(SlowClips) | as_frames(),
    "map, then normalize": lambda pool: sf.map(slow_copy) | unchanged_by_normalize(),
    "map, then model": lambda pool: sf.map(slow_copy) | sf.model(torch.clone),
    "model, then map": lambda pool: sf.model(slow_copy) | sf.map(slow_copy),
    "batch": lambda pool: sf.batch(3) | sf.unbatch(),
    "map, batch, normalize": lambda pool: sf.map(slow_copy) | sf.batch(3) | unchanged_by_normalize() | sf.unbatch(),
}


def consumer_stream(own):
    return torch.cuda.stream(torch.cuda.Stream()) if own else contextlib.nullcontext()


def glance(tensor):
    """Queue reads of `tensor` both at once and late, and keep no reference to it."""
    early = torch.stack(tensor.aminmax())
    torch.cuda._sleep(CYCLES)
    return torch.cat([early, torch.stack(tensor.aminmax())])


def assert_numbered(glances):
    assert torch.stack(glances).round().tolist() == [[number] * 4 for number in range(COUNT)]


@pytest.mark.parametrize("own_stream", [False, True], ids=["default stream", "own stream"])
@pytest.mark.parametrize("stages", STAGES)
def test_every_item_is_right_behind_slow_kernels(stages, own_stream):
    with ThreadPoolExecutor(2) as pool, consumer_stream(own_stream):
        pipeline = numbered() | STAGES[stages](pool)
        for _ in range(2):  # loading a kernel waits for the GPU, which would hide a fault in the first epoch
            assert_numbered([glance(tensor) for tensor in pipeline])


@pytest.mark.anyio
@pytest.mark.parametrize("stages", ["inline map, then map", "async map, then map", "map, batch, normalize"])
async def test_stages_on_the_consumers_loop_neither_use_nor_change_its_stream(stages):
    pipeline, own = numbered() | STAGES[stages](None), torch.cuda.Stream()
    with torch.cuda.stream(own):
        for _ in range(2):
            glances = []
            async with pipeline.open() as items:
                async for tensor in items:
                    assert torch.cuda.current_stream() == own
                    glances.append(glance(tensor))
            assert_numbered(glances)


@pytest.mark.anyio
async def test_served_answers_are_right_on_the_callers_stream():
    async def ask(number):
        return glance(await infer(np.full(2**16, number, np.float32)))

    with consumer_stream(own=True):
        async with (sf.batch(4) | sf.to_device("cuda") | sf.map(slow_copy)).serve() as infer:
            for _ in range(2):
                assert_numbered(await asyncio.gather(*map(ask, range(COUNT))))


def test_a_tensor_that_an_earlier_stage_made_on_the_gpu_is_waited_for():
    made = sf.source(range(COUNT)) | sf.map(lambda number: slow_copy(torch.full((2**16,), number * 1.0, device="cuda")))
    pipeline = made | sf.to_device("cuda") | unchanged_by_normalize()
    with consumer_stream(own=True):
        for _ in range(2):
            assert_numbered([glance(tensor) for tensor in pipeline])


def test_batches_arrive_while_the_consumers_kernel_still_runs():
    pipeline = numbered(np.uint8) | unchanged_by_normalize()
    list(pipeline)  # so that the allocator has its memory, and the kernels are loaded
    torch.cuda._sleep(500 * CYCLES)
    step_over = torch.cuda.Event()
    step_over.record()
    arrived = list(pipeline)
    assert not step_over.query()
    assert_numbered([glance(tensor) for tensor in arrived])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
@pytest.mark.parametrize("executor", ["thread", "inline"])
def test_later_stages_run_with_that_device_current(executor):
    later = sf.map(lambda tensor: tensor + torch.ones(1, device="cuda"), executor=executor)
    (tensor,) = sf.source([np.zeros(1)]) | sf.to_device("cuda:1") | later
    assert (tensor.device.index, tensor.item(), torch.cuda.current_device()) == (1, 1, 0)
