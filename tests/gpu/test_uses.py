"""Training, inference and the benchmark, with a GPU at the end of the pipeline."""

import asyncio

import numpy as np
import pytest
import torch
import torch.distributed as dist

import streamflow as sf
from streamflow.bench import ModelThroughput
from tests.bench.racing import SMALL, bench
from tests.footage import frame_numbers
from tests.live.watching import read

pytestmark = pytest.mark.usefixtures("gpu", "no_leaks")

FIELDS = ("frames", "times", "indices", "valid", "video_ids", "first")


def batches(videos, layout="BTHWC", **options):
    return sf.clips(videos, 8) | sf.decode(**options) | sf.resize(32, 32) | sf.batch(4, layout)


class Brightness(torch.nn.Module):
    def __init__(self, cycles=0):
        super().__init__()
        self.gain, self.cycles = torch.nn.Parameter(torch.ones(())), cycles

    def forward(self, frames):
        torch.cuda._sleep(self.cycles)
        return frames.float().flatten(1).mean(1) * self.gain


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_every_array_arrives_unchanged_even_when_all_batches_are_held(videos, executor):
    with batches(videos, workers=2, executor=executor) | sf.to_device("cuda") as pipeline:
        moved = list(pipeline)
    for one, plain in zip(moved, batches(videos), strict=True):
        for field in FIELDS:
            assert getattr(one, field).is_cuda
            assert np.array_equal(getattr(one, field).cpu(), getattr(plain, field))


def test_batches_are_decoded_into_a_few_pinned_buffers(videos):
    seen = []

    def note(batch):
        seen.append((batch.frames.ctypes.data, torch.from_numpy(batch.frames).is_pinned()))
        return batch

    for _ in batches(videos * 20, workers=2) | sf.map(note) | sf.to_device("cuda"):
        pass
    assert all(pinned for _, pinned in seen)
    assert len(set(seen)) < len(seen) / 3


@pytest.mark.parametrize("layout", ["BTHWC", "BCTHW"])
def test_normalize_and_pathway_give_what_they_give_on_the_host(videos, layout):
    stages = sf.pathway("slow", stride=4) | sf.normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    moved = batches(videos, layout) | sf.to_device("cuda") | stages
    for one, plain in zip(moved, batches(videos, layout) | stages, strict=True):
        assert np.allclose(one.frames.cpu(), plain.frames, atol=1e-5)
        assert np.allclose(one.extras["slow"].cpu(), plain.extras["slow"], atol=1e-5)


def test_a_model_gets_its_input_on_its_own_device_and_its_kernels_count_as_its_time():
    pipeline = sf.source(np.ones((8, 3), np.float32)) | sf.batch(2) | sf.model(Brightness(40_000_000).to("cuda"))
    results = list(pipeline)
    assert all(result.is_cuda and not result.requires_grad and result.tolist() == [1, 1] for result in results)
    assert pipeline.stats()["model"].busy_s > 4 * 0.01


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_a_rank_trains_and_resumes_under_nccl(videos, tmp_path, monkeypatch):
    def make():
        source = sf.clips(videos, 8, shuffle=True)
        return source | sf.decode() | sf.crop(64, 64, "random") | sf.batch(4) | sf.to_device() | sf.normalize()

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        net = torch.nn.parallel.DistributedDataParallel(Brightness().to("cuda"))
        loader, means, states = make(), [], []
        for batch in loader:
            net.zero_grad()
            net(batch.frames).mean().backward()
            dist.all_reduce(mean := batch.frames.mean())
            assert net.module.gain.grad.item() == pytest.approx(mean.item(), abs=1e-4)
            means.append(mean.item())
            states.append(loader.state_dict())
        resumed = make()
        resumed.load_state_dict(states[2])
        assert [batch.frames.mean().item() for batch in resumed] == means[3:] != []
    finally:
        dist.destroy_process_group()


@pytest.mark.anyio
async def test_a_models_results_come_back_with_their_own_live_frames(videos):
    stages = sf.decode() | sf.resize(64, 64) | sf.batch(2, timeout_s=0.5) | sf.to_device("cuda")
    stages |= sf.model(Brightness(2_000_000).to("cuda")) | sf.unbatch()
    async with (sf.live({"a": videos[0], "b": videos[1]}, loop=True) | stages).open() as results:
        clips = await read(results, 12)
    for clip in clips:
        assert clip.extras["result"].item() == pytest.approx(clip.frames.float().mean().item(), abs=1e-3)
        assert frame_numbers(clip.frames.cpu()) == [clip.indices.item() + {"a": 0, "b": 1000}[clip.path]]


@pytest.mark.anyio
async def test_each_served_request_gets_its_own_answer():
    stages = sf.batch(4) | sf.to_device("cuda") | sf.model(Brightness(2_000_000).to("cuda"))
    async with stages.serve() as infer:
        answers = await asyncio.gather(*(infer(np.full(1000, number, np.uint8)) for number in range(30)))
    assert [answer.item() for answer in answers] == pytest.approx(list(range(30)))


def test_model_throughput_waits_for_the_kernels(videos):
    timer = ModelThroughput(Brightness(40_000_000).to("cuda"), warmup=1, iterations=5)
    assert timer.run(batches(videos) | sf.to_device("cuda")).latency_ms > 10


def test_the_benchmark_feeds_a_model_on_the_gpu(videos, tmp_path):
    size = ["--workload", "streams", "--batch-size", 2, "--frames", 4, *SMALL]
    run = bench(tmp_path, "threads", "--no-baselines", "--videos", *videos, *size, "--model", "--device", "cuda")
    assert run.status == 0, run.printed + run.errors
    assert run.results.settings["device"].startswith("cuda")
    assert run.row("model alone").per_batch("step_s") > 0
