"""Tensors come back from another process as they went."""

import pytest
import torch

import streamflow as sf

DTYPES = [torch.uint16, torch.uint32, torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float64, torch.complex64]


def check_tensors_travel(executor):
    grid = torch.arange(300 * 200).reshape(300, 200) % 13
    sent = [form for dtype in DTYPES for whole in [grid.to(dtype)] for form in (whole, whole.T[::2], whole[3, 4])]
    sent += [grid[:0].half(), grid.float().requires_grad_(), grid.to_sparse(), (grid * 1j).conj()]
    with sf.source([{"tensor": tensor} for tensor in sent]) | sf.map(dict, executor=executor) as pipeline:
        for tensor, item in zip(sent, pipeline, strict=True):
            torch.testing.assert_close(item["tensor"], tensor, rtol=0, atol=0)
            assert item["tensor"].requires_grad == tensor.requires_grad


@pytest.mark.slow
@pytest.mark.usefixtures("no_leaks")
def test_tensors_of_every_type_pass_through_a_worker_process():
    check_tensors_travel("process")
