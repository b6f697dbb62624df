import ast
import graphlib
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import streamflow as sf

PACKAGE = Path(sf.__file__).parent
LAYERS = [
    {"errors", "forks", "system"},
    {"footage", "geometry"},
    {"items"},
    {"engine", "video"},
    {"monitor", "sources"},
    {"stages", "trainers"},
    {"bench", "compat"},
    {"cli"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


TREES = {file: ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
MODULES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file for file in TREES
}
MOST_FILES_IN_A_FOLDER = 13


def imported_modules(file):
    """Yield what a file imports anywhere: in functions and for type checkers too."""
    for node in ast.walk(TREES[file]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield whole if (whole := f"{node.module}.{alias.name}") in MODULES else node.module


@pytest.mark.slow
def test_imports_point_one_way():
    wrong = []
    for file in TREES:
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imported_modules(file) if part in HEIGHT else ():
            root, other, *_ = [*module.split("."), "bench"]  # the package itself holds everything below bench
            if root == "streamflow" and other != part and HEIGHT[other] >= HEIGHT[part] + (module == "streamflow"):
                wrong.append(f"{file} imports {module}")
    assert not wrong


def test_the_engine_imports_nothing_about_clips():
    imported = {
        module for file in TREES if file.is_relative_to(PACKAGE / "engine") for module in imported_modules(file)
    }
    own = {module.split(".")[1] for module in imported if module.startswith("streamflow.")}
    assert own <= {"engine", "errors", "forks", "system"}
    assert not {"av", "cv2", "torch"} & {module.split(".")[0] for module in imported}


def test_no_files_import_each_other_in_a_circle():
    graph = {name: MODULES.keys() & set(imported_modules(file)) - {name} for name, file in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for module, file in MODULES.items():
        for node in ast.walk(TREES[file]):
            if isinstance(node, ast.ClassDef) and ".compat." not in module:  # whose names are those of other libraries
                places[node.name].append(module)
    assert not {name: modules for name, modules in places.items() if len(modules) > 1}


def test_a_folder_holds_about_a_dozen_files_at_most():
    sizes = Counter(file.parent for file in TREES if file.name != "__init__.py")
    assert not {folder: size for folder, size in sizes.items() if size > MOST_FILES_IN_A_FOLDER}


@pytest.mark.slow
def test_importing_loads_no_heavy_library():
    program = "import sys, streamflow; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "streamflow.stages.decode.stage" in loaded
    assert not {"torch", "cv2", "nvidia", "ray", "prometheus_client", "fsspec"} & set(loaded)
