"""Runs one piece of a program with the real library and with ours, and compares what each gives or raises."""

import dataclasses

import numpy as np
import pytest
import torch


def assert_alike(program, theirs, ours, *, within=0, **names):
    """`program` is an expression over the names in `theirs` or `ours`."""
    outcomes = []
    for library in (theirs, ours):
        torch.manual_seed(5)
        try:
            outcomes.append(eval(program, {"torch": torch, "np": np, **library, **names}))
        except Exception as error:
            outcomes.append(error)
    expected, got = outcomes
    assert not isinstance(expected, NameError | SyntaxError | AttributeError), expected
    if isinstance(expected, Exception):
        assert isinstance(got, type(expected)), f"{program}: {got!r:.200}, in place of {expected!r}"
    elif isinstance(got, Exception):
        raise got
    else:
        assert_equal(got, expected, program, within)


def assert_equal(got, expected, where, within=0):
    assert type(got).__name__ == type(expected).__name__ or isinstance(expected, int | float), (
        f"{where}: {got!r:.99}, not {expected!r:.99}"
    )
    if dataclasses.is_dataclass(expected):
        assert_equal(
            vars(got), {name: getattr(expected, name) for name in expected.__dataclass_fields__}, where, within
        )
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys(), where
        for key in expected:
            assert_equal(got[key], expected[key], f"{where}: {key}", within)
    elif isinstance(expected, list | tuple):
        for place, parts in enumerate(zip(got, expected, strict=True)):
            assert_equal(*parts, f"{where}: {place}", within)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), f"{where}: {got.shape}, not {expected.shape}"
        np.testing.assert_allclose(got, expected, rtol=0, atol=within + 1e-7, err_msg=where)
    else:
        assert got == (pytest.approx(expected, abs=1e-9) if isinstance(expected, float) else expected), (
            f"{where}: {got}, not {expected}"
        )
