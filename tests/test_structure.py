import ast
import subprocess
import sys
from pathlib import Path

import streamflow as sf

PACKAGE = Path(sf.__file__).parent
LAYERS = [
    {"errors", "forks", "system"},
    {"geometry"},
    {"items"},
    {"engine", "video"},
    {"monitor", "sources"},
    {"stages"},
    {"bench"},
    {"cli"},
]
HEIGHT = {part: height for height, layer in enumerate(LAYERS) for part in layer}


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_imports_point_one_way():
    wrong = []
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imported_modules(file) if part in HEIGHT else ():
            root, other, *_ = [*module.split("."), "bench"]  # the package itself holds everything below bench
            if root == "streamflow" and other != part and HEIGHT[other] >= HEIGHT[part] + (module == "streamflow"):
                wrong.append(f"{file} imports {module}")
            if part == "engine" and root in ("av", "cv2", "torch"):
                wrong.append(f"{file} imports {module}")
    assert not wrong


def test_importing_loads_no_heavy_library():
    program = "import sys, streamflow; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "streamflow.stages.decode.stage" in loaded
    assert not {"torch", "cv2", "nvidia", "ray", "prometheus_client", "fsspec"} & set(loaded)
