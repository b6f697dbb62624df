"""Runs every code block of the README and the docs, in a folder that holds a small dataset."""

import dataclasses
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

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def squeezed(code):
    return "\n".join(line.strip() for line in code.splitlines() if line.strip())


def blocks():
    """Yield the blocks that are not quoted from an example, which has a test of its own."""
    examples = [squeezed(file.read_text()) for file in (ROOT / "examples").rglob("*.py")]
    for page in PAGES:
        for number, (language, code) in enumerate(BLOCK.findall(page.read_text()), 1):
            if not any(squeezed(code) in example for example in examples):
                stands_alone = page.name == "tutorial.md" or (number == 1 and page.parent.name == "guides")
                yield pytest.param(language, textwrap.dedent(code), stands_alone, id=f"{page.name}-{number}")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    return sf.sample_videos(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("language", "code", "stands_alone"), list(blocks()))
def test_every_code_block_runs(language, code, stands_alone, dataset, tmp_path):
    for word, module in {
        "dali": "nvidia.dali",
        "lightning": "lightning",
        "ignite": "ignite",
        "lerobot": "pyarrow",
    }.items():
        if word in code:
            need_module(module)
    if not stands_alone:  # a guide's first program makes all that it needs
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


def callables_of(public):
    """Yield a function, or a class and the methods that it defines, each with its docstring."""
    if not inspect.isclass(public) or not (dataclasses.is_dataclass(public) or issubclass(public, BaseException)):
        yield public
    for name, member in vars(public).items() if inspect.isclass(public) else ():
        if inspect.isfunction(member) and not name.startswith("_"):
            yield member


@pytest.mark.parametrize("name", sf.__all__)
def test_the_reference_has_every_public_name_and_argument(name):
    assert f"::: streamflow.{name}\n" in (ROOT / "docs/reference.md").read_text()
    assert getattr(sf, name).__doc__
    for each in callables_of(getattr(sf, name)):
        described = set(re.findall(r"^ +\**(\w+): ", inspect.getdoc(each) or "", re.MULTILINE))
        arguments = {name for name in inspect.signature(each).parameters if name != "self" and name[0] != "_"}
        assert each.__doc__ and arguments <= described, f"{each.__qualname__} lacks {arguments - described}"
