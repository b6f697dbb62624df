"""LeRobot's own writer and reader, in the environments whose Pythons STREAMFLOW_TEST_LEROBOT names, apart by ":"."""

import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf

PYTHONS = os.environ.get("STREAMFLOW_TEST_LEROBOT", "").split(os.pathsep)

pytestmark = [pytest.mark.hosts, pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", params=PYTHONS)
def folder(request, tmp_path_factory):
    if not request.param:
        pytest.skip("STREAMFLOW_TEST_LEROBOT names no Python that has LeRobot")
    folder = tmp_path_factory.mktemp("lerobot")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    command = [request.param, Path(__file__).with_name("by_lerobot.py"), folder]
    subprocess.run(command, env=os.environ | offline, check=True, timeout=500)
    return folder


@pytest.mark.parametrize("reading", ["plain", "deltas", "some"])
def test_a_batch_is_what_lerobots_own_loader_gives(folder, reading):
    options, theirs = pickle.loads((folder / f"{reading}.pickle").read_bytes())
    loader = sf.lerobot(folder / "set", **options) | sf.decode() | sf.batch(5, layout="BTCHW")
    ours = [batch.extras for batch in loader | sf.to_device("cpu") | sf.normalize()]
    assert len(ours) == len(theirs) == len(loader)
    for own, other in zip(ours, theirs, strict=True):
        assert own.keys() == other.keys()
        assert own.pop("task") == other.pop("task")
        for key, expected in other.items():
            found = own[key].numpy()
            assert (key, found.shape, found.dtype) == (key, expected.shape, expected.dtype)
            # LeRobot works out a video's depth in float32, so it may round to the next millimetre.
            allowed = 1 if key == "observation.depth.video" else 1e-6
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=allowed, err_msg=key)
