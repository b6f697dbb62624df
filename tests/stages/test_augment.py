import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import streamflow as sf
from tests.chains.functions import roll_at_random
from tests.conftest import need_module
from tests.footage import make_video

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]  # each worker imports torch


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    def noise(number, size):
        return np.random.default_rng(number).integers(0, 255, (*size, 3), np.uint8)

    folder = tmp_path_factory.mktemp("augment")
    return [str(make_video(folder / "ab"[n % 2] / f"{n}.mp4", 8, start=10 * n, draw=noise)) for n in range(4)]


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def check_that_it_resumes(files, transform):
    def line(workers):
        return sf.clips(files[:1] * 6, 2, sampling="spaced") | sf.decode() | sf.augment(transform, workers=workers)

    before, whole = global_states(), []
    with line(1) as loader, line(2) as resumed:
        for clip in loader:
            whole.append(clip.frames.tobytes())
            if len(whole) == 2:
                resumed.load_state_dict(loader.state_dict())
        assert global_states() == before
        assert [clip.frames.tobytes() for clip in resumed] == whole[2:]
        assert len({*whole, *(clip.frames.tobytes() for clip in loader)}) == 12  # with the next epoch's


def test_the_same_draws_come_with_any_workers_and_after_a_resume_and_the_loops_own_are_untouched(files):
    check_that_it_resumes(files, lambda frames: roll_at_random(frames))


@pytest.mark.hosts
def test_torchvisions_transforms_go_in_as_they_are(files):
    v2 = need_module("torchvision.transforms.v2")
    check_that_it_resumes(files, v2.Compose([v2.ColorJitter(0.4, 0.4, 0.4), v2.RandAugment()]))


def test_every_camera_gets_the_same_draws_and_every_view_its_own(files):
    rows = [{"cameras": {"top": files[0], "side": files[0]}, "times": [0, 0.04]}]
    piece = sf.augment(lambda frames: roll_at_random(frames)[..., :20].float(), workers=1) | sf.crop(16, 16)
    with sf.clips(rows, sampling="given") | sf.decode() | sf.views(a=piece, b=piece) | sf.batch(1, "BTCHW") as loader:
        (batch,) = loader
    assert batch.frames.shape == (1, 2, 3, 16, 16) and batch.frames.dtype == np.float32
    assert all(np.array_equal(batch.extras[key], batch.frames) for key in ("a", "top", "side", "a/side"))
    assert np.array_equal(batch.extras["b/side"], batch.extras["b"])
    assert not np.array_equal(batch.extras["b"], batch.frames)


def test_what_cannot_work_is_refused(files):
    source = sf.clips(files, 2) | sf.decode()
    with pytest.raises(sf.UsageError, match="before batch"):
        list(source | sf.batch(2) | sf.augment(abs))
    with pytest.raises(sf.UsageError, match=r"must give a tensor \[2, C, H, W\], not \[3, 64, 96\]"):
        list(source | sf.augment(lambda frames: frames[0], workers=1))


@pytest.mark.hosts
@pytest.mark.timeout(300)
def test_the_videomae_example_trains(files, tmp_path):
    for module in ("torchvision", "transformers", "accelerate"):
        need_module(module)
    script = Path(__file__).parents[2] / "examples" / "train_videomae.py"
    done = subprocess.run([sys.executable, script, Path(files[0]).parents[1], tmp_path], capture_output=True, text=True)
    assert "eval_accuracy" in done.stdout, done.stderr
