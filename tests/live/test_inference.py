"""Models and trackers behind a live source."""

import threading

import numpy as np
import pytest

import streamflow as sf
from tests.conftest import need_module
from tests.footage import frame_numbers
from tests.live.watching import number_of, read

torch = need_module("torch")
pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


class Brightness(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = set()

    def forward(self, frames):
        self.calls.add((not torch.is_grad_enabled(), self.training, threading.current_thread().name))
        return frames.float().mean((1, 2, 3, 4))


@pytest.mark.slow
async def test_each_result_comes_back_with_its_own_frame_and_camera(short, small):
    module = Brightness()
    stages = sf.decode() | sf.resize(64, 64) | sf.batch(2, timeout_s=0.5) | sf.model(module) | sf.unbatch()
    pipeline = sf.live({"a": short, "b": small}, loop=True) | stages
    async with pipeline.open() as results:
        clips = await read(results, 20)
    for clip in clips:
        assert clip.extras["result"].item() == pytest.approx(clip.frames.mean(), abs=1e-3)
        assert number_of(clip) == clip.indices[0] + {"a": 0, "b": 1000}[clip.path]
    assert pipeline.stats()["model"].items < 20
    assert sum(status.delivered for status in pipeline.status().values()) == 20
    assert module.calls == {(True, False, "streamflow-model-0")}


def test_boxes_map_back_from_a_padded_batch_of_mixed_cameras(short, small):
    stages = sf.decode() | sf.resize(128, 128, fit="pad", keep_original=True) | sf.batch(4) | sf.unbatch()
    clips = list(sf.live({"a": short, "b": small}, fps=10, realtime=False) | stages)
    assert {clip.path for clip in clips} == {"a", "b"}
    for clip in clips:
        rows, columns = np.nonzero(clip.frames[0].any(-1))
        box = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
        _, height, width, _ = clip.extras["original"].shape
        assert (height, width) == {"a": (64, 96), "b": (48, 48)}[clip.path]
        assert (box - clip.extras["offset"]) / clip.extras["scale"] == pytest.approx(
            np.array([[0, 0], [width, height]])
        )
        assert frame_numbers(clip.extras["original"])[0] % 1000 == clip.indices[0]


class Diary:
    def __init__(self):
        self.numbers = []

    def __call__(self, clip):
        self.numbers.append(number_of(clip))
        return clip, list(self.numbers)


@pytest.mark.parametrize("when_full", ["latest", "block"])
async def test_each_camera_has_its_own_state_in_order_and_anew_for_each_play(short, small, when_full):
    cameras = sf.live({"a": short, "b": small}, loop=True, when_full=when_full)
    stages = sf.decode() | sf.resize(64, 64) | sf.batch(2, timeout_s=0.01) | sf.stateful(Diary)
    expected, plays = {}, 0
    async with (cameras | stages).open() as results:
        while plays < 4:
            [(clip, numbers)] = await read(results, 1)
            plays += clip.first
            expected[clip.path] = [*([] if clip.first else expected[clip.path]), number_of(clip)]
            assert numbers == expected[clip.path] == sorted(set(numbers))


async def test_a_filter_that_drops_whole_rounds_does_not_stall_the_cameras(short):
    stages = sf.decode() | sf.filter(lambda clip: clip.indices[0] > 30) | sf.batch(2, timeout_s=0.001)
    async with (sf.live(short, loop=True) | stages).open() as batches:
        assert all((batch.indices > 30).all() for batch in await read(batches, 3))


def test_an_error_of_the_model_reaches_the_consumer(short):
    with pytest.raises(ZeroDivisionError):
        list(sf.live(short, loop=True) | sf.decode() | sf.batch(2, timeout_s=0.01) | sf.model(lambda frames: 1 / 0))
