"""Runs the tests in `isolated/`, inside a network that has only loopback."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import missing, need_program
from tests.scale import namespaces


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("file", "modules", "programs"),
    [("test_ray.py", ["ray"], []), ("test_object_storage.py", ["ray", "s3fs"], ["weed"])],
    ids=["ray", "object storage"],
)
def test_in_a_network_of_its_own(file, modules, programs):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            missing(module)
    for program in programs:
        need_program(program)
    if (prefix := namespaces.prefix(own_processes=True)) is None:
        pytest.skip("it runs only in a network namespace, and `unshare` or `ip` is missing or not permitted here")
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"isolated/{file}"]
    with tempfile.TemporaryDirectory() as folder:  # not tmp_path: Ray's sockets need a short path
        result = subprocess.run(
            command, cwd=Path(__file__).parent, env=os.environ | {"TMPDIR": folder}, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout + result.stderr
