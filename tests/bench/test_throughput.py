import itertools
import time

import numpy as np
import pytest
import torch

from streamflow.bench import ModelThroughput
from streamflow.errors import StreamflowError, UsageError
from tests.conftest import need_module


class Recorder(torch.nn.Module):
    def __init__(self, fail_after=None):
        super().__init__()
        self.calls, self.fail_after = [], fail_after

    def forward(self, *inputs):
        self.calls.append((tuple(float(one.sum()) for one in inputs), torch.is_grad_enabled(), self.training))
        if self.fail_after is not None and len(self.calls) > self.fail_after:
            raise ValueError("no more")
        time.sleep(0.002)
        return inputs[0]


def counting():
    buffer = np.zeros(1)
    for number in itertools.count():
        buffer[0] = number
        yield buffer


def test_it_times_the_first_batches_of_any_loader_without_gradients():
    model = Recorder()
    meter = ModelThroughput(model, threads=2, warmup=3, iterations=20, max_batches=3)
    stats = meter.run(counting())
    assert set(model.calls) == {((float(number),), False, False) for number in range(3)}
    assert len(model.calls) == 3 + 2 * 3 + stats.iterations
    assert stats is meter.stats
    assert stats.latency_ms >= 2
    assert stats.batches_per_second == pytest.approx(2 * 1000 / stats.latency_ms)
    assert model.training


def test_a_transform_may_give_several_inputs():
    model = Recorder()
    ModelThroughput(model, iterations=2, max_batches=1, transform=lambda batch: (batch + 1, batch + 2)).run(counting())
    assert {inputs for inputs, *_ in model.calls} == {(1.0, 2.0)}


def test_it_takes_the_frames_of_a_pipelines_batches_and_stops_the_pipeline(videos):
    import streamflow as sf

    model = Recorder()
    loader = sf.clips(videos, frames=2) | sf.decode() | sf.batch(2)
    ModelThroughput(model, iterations=2, max_batches=1).run(loader)
    assert {inputs for inputs, *_ in model.calls} == {(float(next(iter(loader)).frames.sum()),)}


@pytest.mark.parametrize(("calls", "error"), [(0, ValueError), (4, StreamflowError)])
def test_a_model_that_raises_does_not_abort_the_process(calls, error):
    with pytest.raises(error, match="no more"):
        ModelThroughput(Recorder(calls), max_batches=2).run(counting())


def test_misuse_is_named():
    with pytest.raises(UsageError, match="threads"):
        ModelThroughput(Recorder(), threads=0)
    with pytest.raises(UsageError, match="no batch"):
        ModelThroughput(Recorder()).run([])
    with pytest.raises(UsageError, match="nothing is measured"):
        _ = ModelThroughput(Recorder()).stats


@pytest.mark.slow
def test_it_attaches_to_an_ignite_engine_and_detaches_on_exit():
    engine = need_module("ignite.engine").Engine(lambda engine, batch: None)
    model, data = Recorder(), [(torch.tensor([float(number)]), "label") for number in range(5)]
    with ModelThroughput(model, iterations=5, max_batches=2).attach(engine) as meter:
        engine.run(data)
        assert meter.stats.iterations >= 5
    assert {inputs for inputs, *_ in model.calls} == {(0.0,), (1.0,)}
    model.calls.clear()
    engine.run(data)
    assert not model.calls
