import asyncio
import collections
import contextlib
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import streamflow as sf
from streamflow.stages.device import PinnedBuffers

pytestmark = pytest.mark.usefixtures("no_leaks")


def batches(videos, layout="BTHWC", **options):
    return sf.clips(videos, 8) | sf.decode(**options) | sf.resize(32, 32) | sf.batch(4, layout)


def test_on_the_cpu_tensors_share_the_batchs_memory():
    array = np.zeros((2, 3))
    ((tensor, name),) = sf.source([(array, "a")]) | sf.to_device("cpu")
    assert (tensor.data_ptr(), name) == (array.ctypes.data, "a")


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_every_array_arrives_unchanged_even_when_all_batches_are_held(videos, executor):
    with batches(videos, executor=executor) | sf.to_device("cpu") as pipeline:
        moved = list(pipeline)
    for one, plain in zip(moved, batches(videos), strict=True):
        for field in ("frames", "times", "indices", "valid", "video_ids", "first"):
            assert getattr(one, field).is_cpu
            assert np.array_equal(getattr(one, field).cpu(), getattr(plain, field))


def test_a_device_without_streams_takes_the_copying_path(videos):
    assert {batch.frames.device.type for batch in batches(videos) | sf.to_device("meta")} == {"meta"}


def test_a_device_that_is_not_there_is_refused_at_once():
    with pytest.raises(sf.UsageError, match="CUDA devices"):
        sf.to_device("cuda:99")


def test_times_become_float32_for_mps_which_has_no_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    (clip,) = sf.source([sf.Clip(np.zeros((2, 4, 4, 3), np.uint8))]) | sf.to_device("mps")
    assert (clip.times.dtype, clip.frames.dtype) == (torch.float32, torch.uint8)


@pytest.mark.anyio
async def test_all_later_work_and_nothing_else_runs_in_the_devices_scope(monkeypatch):
    inside, seen = threading.local(), []

    @contextlib.contextmanager
    def scope():
        inside.now = True
        try:
            yield
        finally:
            inside.now = False

    def note(item):
        seen.append(getattr(inside, "now", False))
        return item

    async def note_after_a_time_out(item):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.001):
                await asyncio.sleep(5)
        return note(item)

    monkeypatch.setattr("streamflow.stages.device.scope_of", lambda device: scope)
    with ThreadPoolExecutor(1) as pool:
        pipeline = sf.source(np.ones((4, 1))) | sf.to_device("cpu") | sf.map(note) | sf.map(note, executor="inline")
        pipeline |= sf.map(note, executor=pool) | sf.map(note_after_a_time_out) | sf.filter(note, executor="inline")
        pipeline |= sf.flat_map(lambda item: [note(item)]) | sf.batch(1, timeout_s=0.01, collate=note)
        async with pipeline.open() as items:
            assert [getattr(inside, "now", False) async for _ in items] == [False] * 4
    assert seen == [True] * 4 * 7


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("layout", ["BTHWC", "BCTHW"])
def test_normalize_and_pathway_follow_the_layout(videos, layout, device):
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.4])
    pipeline = batches(videos, layout) | sf.to_device(device) if device else batches(videos, layout)
    batch = next(iter(pipeline | sf.pathway("slow", stride=4) | sf.normalize(mean, std))).to("cpu")
    expected = (next(iter(batches(videos))).frames / 255 - mean) / std
    assert batch.frames.dtype == torch.float32
    for clip, frames in zip(batch.clips(), expected, strict=True):
        assert np.allclose(clip.frames, frames, atol=1e-5)
        assert np.allclose(clip.extras["slow"], frames[::4], atol=1e-5)


def test_a_models_results_have_no_gradient_and_can_be_changed_and_trained_on():
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
    (result,) = sf.source(np.ones((4, 3), np.float32)) | sf.batch(4) | sf.model(net)
    assert not result.requires_grad
    assert torch.allclose(result, net[0](torch.ones(4, 3)))
    head = torch.nn.Linear(2, 1)
    head(result.mul_(2)).sum().backward()
    assert torch.allclose(head.weight.grad[0], result.sum(0))


@dataclasses.dataclass(frozen=True)
class Found:
    boxes: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda tensor: tensor, lambda result: result),
        (lambda tensor: [collections.OrderedDict(boxes=tensor)], lambda result: result[0].popitem(last=False)[1]),
        (Found, lambda result: result.boxes),
        (torch.Tensor.numpy, lambda result: result),
    ],
)
def test_a_model_that_reuses_its_output_overwrites_no_earlier_result(pack, unpack):
    output = torch.zeros(1)  # as a model does that replays a CUDA graph
    results = list(sf.source(torch.arange(6.0)[:, None]) | sf.model(lambda value: pack(output.copy_(value))))
    assert [unpack(result).item() for result in results] == [0, 1, 2, 3, 4, 5]


def test_pinned_memory_is_asked_for_on_the_cpu_and_counted_at_the_size_that_torch_takes(monkeypatch):
    asked, empty = [], torch.empty

    def unpinned(size, *, pin_memory, **options):
        asked.append((size, options["device"], pin_memory))
        return empty(size, **options)

    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch, "empty", unpinned)
    buffers = PinnedBuffers("cuda:1")
    shapes = [buffers.empty((size,)).shape for size in (2**20 + 1, 2**21, 2**21 + 1)]
    assert shapes == [(2**20 + 1,), (2**21,), (2**21 + 1,)]
    assert asked == [(2**21, "cpu", True), (2**22, "cpu", True)]
