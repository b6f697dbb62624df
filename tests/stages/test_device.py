import numpy as np
import pytest
import torch

import streamflow as sf

pytestmark = pytest.mark.usefixtures("no_leaks")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def batches(videos, layout="BTHWC", **options):
    return sf.clips(videos, 8) | sf.decode(**options) | sf.resize(32, 32) | sf.batch(4, layout)


def test_on_the_cpu_tensors_share_the_batchs_memory():
    array = np.zeros((2, 3))
    ((tensor, name),) = sf.source([(array, "a")]) | sf.to_device("cpu")
    assert (tensor.data_ptr(), name) == (array.ctypes.data, "a")


@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("device", DEVICES)
def test_every_array_arrives_unchanged_even_when_all_batches_are_held(videos, device, executor):
    with batches(videos, executor=executor) | sf.to_device(device) as pipeline:
        moved = list(pipeline)
    for one, plain in zip(moved, batches(videos), strict=True):
        for field in ("frames", "times", "indices", "valid", "video_ids", "first"):
            assert getattr(one, field).device.type == device
            assert np.array_equal(getattr(one, field).cpu(), getattr(plain, field))


def test_a_device_without_streams_takes_the_copying_path(videos):
    assert {batch.frames.device.type for batch in batches(videos) | sf.to_device("meta")} == {"meta"}


def test_a_device_that_is_not_there_is_refused_at_once():
    with pytest.raises(sf.UsageError, match="CUDA devices"):
        sf.to_device("cuda:99")


@needs_gpu
def test_batches_for_a_gpu_are_decoded_into_pinned_memory(videos):
    def note(batch):
        return batch.replace(extras={"pinned": torch.from_numpy(batch.frames).is_pinned()})

    assert all(batch.extras["pinned"] for batch in batches(videos) | sf.map(note) | sf.to_device("cuda"))


@needs_gpu
def test_a_consumer_that_lags_on_its_own_stream_reads_the_right_frames(videos):
    with torch.cuda.stream(torch.cuda.Stream()):
        sums = []
        for batch in batches(videos * 5) | sf.to_device("cuda"):
            torch.cuda._sleep(20_000_000)
            sums.append(batch.frames.sum())
        assert [int(each) for each in sums] == [batch.frames.sum() for batch in batches(videos * 5)]


@pytest.mark.parametrize("device", [None, *DEVICES])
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


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_runs_in_inference_mode_on_its_own_device(device):
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout()).to(device)
    (result,) = sf.source(np.ones((4, 3), np.float32)) | sf.batch(4) | sf.model(net)
    assert result.is_inference()
    assert torch.allclose(result, net[0](torch.ones(4, 3, device=device)))
