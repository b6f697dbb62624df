import dataclasses

import numpy as np
import pytest
import torch

import streamflow as sf
from tests.conftest import need_module
from tests.footage import make_video


@pytest.mark.parametrize("tensors", [sf.map(lambda item: item), sf.to_device("cpu")], ids=["arrays", "tensors"])
@pytest.mark.parametrize("batching", [sf.batch(1), sf.map(lambda clip: clip)], ids=["batch", "clip"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_true_precisions_cast_the_frames_and_leave_the_times_alone(dtype, batching, tensors, tmp_path):
    plugins = need_module("lightning.pytorch.plugins.precision")
    half = {torch.bfloat16: "bf16-true", torch.float16: "16-true"}.get(dtype)
    precision = plugins.HalfPrecision(half) if half else plugins.DoublePrecision()
    views = sf.views(a=sf.crop(8, 8, "random"), b=sf.crop(8, 8))
    (item,) = sf.clips(make_video(tmp_path / "a.mp4", 8), 8) | sf.decode() | views | batching | tensors | sf.normalize()
    cast = precision.convert_input(item).to("cpu")  # as the Trainer does
    assert cast.frames.dtype == cast.extras["b"].dtype == dtype and cast.indices.dtype == torch.int64
    assert cast.times.dtype == torch.float64 and np.array_equal(cast.times, item.times)
    assert cast.geometry == item.geometry and str(item.frames.dtype).endswith("float32")
    assert not dataclasses.replace(item, times=item.times * 0).times.any()
