"""Importing a loader's file without letting its name hide a real package."""

import importlib
import importlib.util
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType


def import_place(place: str, scratch: Path, alias: str = "benchmarked_file", helpers: Sequence[str] = ()) -> ModuleType:
    """Import a file as `alias`, through a stand-in that spawned workers can import too."""
    file = Path(place)
    if not file.is_absolute():
        return importlib.import_module(place)
    if not (file.parent / "streamflow").is_dir():
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != file.parent]
    if file.stem.isidentifier() and file.stem not in sys.modules and importlib.util.find_spec(file.stem) is None:
        sys.modules[file.stem] = None  # type: ignore[assignment]  # so spdl.py's `import spdl` can't find itself
    sys.path += [str(file.parent), str(scratch)]  # last, so that its neighbours import but hide nothing
    for helper in helpers:
        shutil.copy(helper, scratch)
    (scratch / f"{alias}.py").write_text(
        f"import pathlib\n__file__ = {place!a}\nexec(compile(pathlib.Path(__file__).read_bytes(), __file__, 'exec'))\n"
    )
    importlib.invalidate_caches()
    return importlib.import_module(alias)
