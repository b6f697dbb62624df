"""What `./run` chooses. Stand-ins for Python and nvidia-smi note what it asks, since a real install takes minutes."""

import shutil
import subprocess
from pathlib import Path

import pytest

PYTHON = """#!/bin/sh
case "$1 $2" in
"-m venv") mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip"; basename "$0" > "$3/made-by" ;;
"-m pip") shift 4; echo "$*" >> "$HOME/asked"; case "$*" in *torch*) touch "$HOME/torch" ;; esac ;;
*"m.version('torch')") test -e "$HOME/torch" ;;
esac
"""
TOOLS = ["bash", "basename", "cat", "cksum", "cp", "dirname", "head", "mkdir", "rm", "sort", "touch", "true"]


class Clone:
    def __init__(self, folder):
        self.root, self.bin = folder / "a clone", folder / "bin"
        self.source = self.root / "streamflow/video/native/module.c"
        for file in (self.source, self.root / "pyproject.toml", self.root / "setup.py"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        shutil.copy(Path(__file__).parents[2] / "run", self.root)
        self.bin.mkdir()
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.add("python3", PYTHON)

    def add(self, name, script):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def run(self, **variables):
        """Return what pip was asked, or the error."""
        (asked := self.bin.parent / "asked").write_text("")
        variables |= {"PATH": str(self.bin), "HOME": str(self.bin.parent)}
        done = subprocess.run([self.root / "run", "true"], env=variables, capture_output=True, text=True)
        return done.stderr if done.returncode else asked.read_text().replace(str(self.root), ".")


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        (None, "torch==2.13.0 --editable .[dali,test]"),
        ("580.65.06, 9.0", "torch==2.13.0"),
        ("580.65.06, 12.0\n580.65.06, 7.0", "torch==2.9.1"),
        ("535.183.01, 8.6", "torch==2.9.1"),
        ("550.1, 6.1", "torch==2.7.1"),
        ("510.47.03, 8.0", "driver 510 is too old"),
    ],
)
def test_torch_suits_the_driver_and_the_oldest_card(clone, gpus, words):
    if gpus:
        clone.add("nvidia-smi", f"#!/bin/sh\necho '{gpus}'")
    assert words in clone.run()


def test_a_torch_that_the_user_names_is_installed_once_and_stays(clone):
    assert clone.run(TORCH="torch==2.8.0 --pre") == "torch==2.8.0 --pre\ntorch --editable .[dali,test]\n"
    assert clone.run(TORCH="torch==2.8.0 --pre") == ""
    (clone.root / "pyproject.toml").write_text("changed")
    assert clone.run() == "torch --editable .[dali,test]\n"


def test_a_change_to_the_c_sources_builds_them_again(clone):
    clone.run()
    assert clone.run() == ""
    clone.source.write_text("changed")
    assert clone.run() == "--no-deps --editable .\n"


def test_a_python_that_does_not_work_is_passed_over(clone):
    clone.add("python3", "#!/bin/sh\nexit 1")
    assert "found no Python 3.11" in clone.run()
    clone.add("python3.12", PYTHON)
    assert "PYTHON=python3 is not" in clone.run(PYTHON="python3")
    clone.run()
    assert (clone.root / ".venv/made-by").read_text() == "python3.12\n"
