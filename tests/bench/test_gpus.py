import os
import time

import pytest
import torch

from streamflow.bench.machine import has_nvidia_card
from streamflow.bench.run.process import gpus
from streamflow.bench.run.process.launcher import Launcher
from tests.bench.racing import bench

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU here works")


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x068000", False), ("0x8086", "0x03", False)],
)
def test_a_card_is_found_without_a_driver_unless_the_user_hides_it(tmp_path, monkeypatch, vendor, kind, found):
    (device := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert has_nvidia_card(tmp_path) == found
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_nvidia_card(tmp_path)


def deferred_error():
    raise torch.cuda.DeferredCudaCallError("the driver is too old")


@pytest.mark.parametrize(
    ("init", "cause"),
    [
        (None, "is a build without CUDA"),
        (deferred_error, "DeferredCudaCallError: the driver is too old"),
        (lambda: os._exit(7), "status 7"),
        (lambda: time.sleep(60), "did not start within 0.1 s"),
    ],
)
def test_a_card_that_torch_cannot_use_has_a_cause(monkeypatch, init, cause):
    monkeypatch.setattr(gpus, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(gpus, "PROBE_S", 0.1 if "did not start" in cause else 90)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: init is not None)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert cause in gpus.probe_gpus(0)[1]


def test_an_unusable_gpu_is_an_error_and_not_a_race_on_the_cpu(tmp_path, videos, monkeypatch):
    monkeypatch.setattr(Launcher, "find_gpus", lambda *_: ([], "the driver is too old"))
    run = bench(tmp_path, "--videos", videos, "--device", "auto")
    assert (run.status, run.printed) == (2, "")
    assert "can't be used: the driver is too old" in run.errors
    assert "--device cpu" in run.errors
