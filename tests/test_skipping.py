"""A run that is meant to test everything can't pass by skipping the real footage."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

@pytest.mark.skipif(True, reason="the ffmpeg command is absent")
def test_that_needs_a_program(shared_videos): pass

def test_that_needs_only_footage(shared_videos): pass

@pytest.mark.skipif(True, reason="there is no GPU")
def test_that_needs_a_gpu(shared_videos): pass
"""


@pytest.mark.parametrize(
    ("insist", "folder", "expected"),
    [
        ("1", "shared/videos", "1 passed, 1 skipped, 1 error"),
        ("1", "shared", "1 skipped, 2 errors"),
        ("1", "other", "3 skipped"),
        ("", "shared/videos", "1 passed, 2 skipped"),
    ],
)
def test_footage_tests_fail_instead_of_skipping_where_they_should_run(tmp_path, insist, folder, expected):
    (tests := tmp_path / "checkout/tests").mkdir(parents=True)
    (tmp_path / folder).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("conftest.py"), tests)
    (tests / "test_footage.py").write_text(TESTS)
    settings = os.environ | {"STREAMFLOW_TEST_ALL": insist, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tests, env=settings, capture_output=True, text=True, timeout=100
    )
    assert done.stdout.splitlines()[-1].startswith(f"{expected} in"), done.stdout
