"""Runs the tests in `isolated/`, inside a network that has only loopback."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import streamflow as sf
from tests.conftest import missing
from tests.scale import namespaces


@pytest.mark.slow
@pytest.mark.timeout(700)
def test_ray_and_object_storage_in_a_network_of_their_own():
    if importlib.util.find_spec("ray") is None:
        missing("ray")
    if (prefix := namespaces.prefix(own_processes=True)) is None:
        pytest.skip("it runs only in a network namespace, and `unshare` or `ip` is missing or not permitted here")
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "isolated"]
    with tempfile.TemporaryDirectory() as folder:  # not tmp_path: Ray's sockets need a short path
        result = subprocess.run(
            command, cwd=Path(__file__).parent, env=os.environ | {"TMPDIR": folder}, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout + result.stderr
    if skips := [line for line in result.stdout.splitlines() if line.startswith("SKIPPED")]:
        pytest.skip(f"the others passed, but: {skips}")


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(sf.UsageError, match="`ray` extra"):
        list(sf.source([1]) | sf.map(abs, executor="ray"))
