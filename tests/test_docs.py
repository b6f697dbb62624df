"""Runs every code block of the README and the docs, in a folder that holds a small dataset."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import streamflow as sf
from tests.conftest import need_module
from tests.footage import make_video

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def squeezed(code):
    return "\n".join(line.strip() for line in code.splitlines() if line.strip())


def blocks():
    """Yield the blocks that are not quoted from an example, which has a test of its own."""
    examples = [squeezed(file.read_text()) for file in (ROOT / "examples").rglob("*.py")]
    for page in PAGES:
        for number, (language, code) in enumerate(BLOCK.findall(page.read_text()), 1):
            if not any(squeezed(code) in example for example in examples):
                yield pytest.param(language, textwrap.dedent(code), id=f"{page.name}-{number}")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    for number in range(8):
        make_video(folder / ("left", "right")[number % 2] / f"{number}.mp4", 40, start=100 * number)
    return folder


@pytest.mark.parametrize(("language", "code"), list(blocks()))
def test_every_code_block_runs(language, code, dataset, tmp_path):
    for word, module in {"dali": "nvidia.dali", "lightning": "lightning", "ignite": "ignite"}.items():
        if word in code:
            need_module(module)
    shutil.copytree(dataset, tmp_path / "videos")
    for name in ("bench.py", "pipelines", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (script := tmp_path / "block").write_text(code)
    program = [sys.executable] if language == "python" else ["bash", "-e"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*program, script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", sf.__all__)
def test_the_reference_has_every_public_name_and_argument(name):
    found = re.search(rf"`{name}(\(.*?\))?`", (ROOT / "docs/reference.md").read_text())
    assert found
    if inspect.isfunction(function := getattr(sf, name)):
        signatures = " ".join(re.findall(rf"`{name}\((.*?)\)`", found.string))
        assert set(inspect.signature(function).parameters) - {"name"} <= set(re.findall(r"\w+", signatures))
