"""Finding the files to race, and importing one without letting its name hide a real package."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from streamflow.errors import UsageError

BASELINES = ("dali", "iterable_dataset", "process_pool", "opencv_loop", "threads")
OURS = ("threads", "process_pool")
_MODULE = "benchmarked_file"


@dataclass(frozen=True)
class Loader:
    """A function that takes a workload and returns batches."""

    name: str
    place: str  # a file, or the name of one of our modules
    function: str = "build"
    role: str = "baseline"  # or "named", "listed" (in a named folder), "limit", "model", "opt-in"
    ours: bool = False
    unexported: bool = False  # runs without the exporter even when others have it, to show its cost


LIMIT = Loader("limit", "streamflow.bench.workloads.limit", role="limit")
MODEL_ALONE = Loader("model alone", "streamflow.bench.run.process.model", "one_batch_forever", role="model")
ITEM_LOADERS = (
    Loader("inline", "streamflow.bench.workloads.items", "inline", ours=True),
    Loader("threads", "streamflow.bench.workloads.items", "threads", ours=True),
    Loader("process_pool", "streamflow.bench.workloads.items", "processes", ours=True),
    Loader("DataLoader, no workers", "streamflow.bench.workloads.items", "data_loader_inline"),
    Loader("DataLoader", "streamflow.bench.workloads.items", "data_loader"),
    Loader("spdl", "streamflow.bench.workloads.items", "spdl_threads"),
)


def packaged_folder() -> Path:
    """Return the `pipelines` folder of the wheel, or of the checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "data/pipelines" if (package / "data/pipelines").is_dir() else package.parent / "pipelines"


def packaged(name: str) -> Loader:
    return Loader(name, str(packaged_folder() / f"{name}.py"), ours=name in OURS)


def find_loaders(names: Sequence[str], *, baselines: bool) -> list[Loader]:
    """Return the named files and folders, then the baselines that they don't already hold."""
    loaders: list[Loader] = []
    for name in names:
        path = _locate(name)
        files = [file for file in sorted(path.glob("*.py")) if file.name[0] not in "_."] if path.is_dir() else [path]
        if not files:
            raise UsageError(f"{name}: there is no .py file in this folder")
        for file in files:
            ours = file.parent == packaged_folder() and file.stem in OURS
            loaders.append(Loader(file.stem, str(file), role="listed" if path.is_dir() else "named", ours=ours))
    singly = {loader.place for loader in loaders if loader.role == "named"}
    loaders = [loader for loader in loaders if loader.role == "named" or loader.place not in singly]
    places = {loader.place for loader in loaders}
    if baselines:
        loaders += [loader for loader in map(packaged, BASELINES) if loader.place not in places]
    # A packaged file keeps its plain name, so that the name means the same in every report.
    taken = {LIMIT.name, MODEL_ALONE.name}
    for place, loader in sorted(enumerate(loaders), key=lambda pair: Path(pair[1].place).parent != packaged_folder()):
        options = [loader.name] + [f"{loader.name} ({number})" for number in range(2, len(loaders) + 3)]
        loaders[place] = replace(loader, name=next(option for option in options if option not in taken))
        taken.add(loaders[place].name)
    return loaders


def _locate(name: str) -> Path:
    path = Path(name)
    if path.is_file() or (path.is_dir() and any(path.glob("*.py"))):
        return path.resolve()
    if path.parts == ("pipelines",):
        return packaged_folder()
    ours = packaged_folder() / f"{path.name.removesuffix('.py')}.py"
    if path.parts[:-1] in ((), ("pipelines",)) and ours.is_file():
        return ours
    if path.is_dir():
        return path
    known = ", ".join(sorted(file.stem for file in packaged_folder().glob("[!_]*.py")))
    raise UsageError(f"{name}: there is no such file. Name a file that defines build(workload), or one of: {known}")


def import_place(place: str, scratch: Path, alias: str = _MODULE) -> ModuleType:
    """Import a file as `alias`, through a stand-in that spawned workers can import too."""
    file = Path(place)
    if not file.is_absolute():
        return importlib.import_module(place)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != file.parent or _holds_us(file.parent)]
    if file.stem.isidentifier() and file.stem not in sys.modules and importlib.util.find_spec(file.stem) is None:
        sys.modules[file.stem] = None  # type: ignore[assignment]  # so spdl.py's `import spdl` can't find itself
    sys.path += [str(scratch), str(file.parent)]  # last, so that its neighbours import but hide nothing
    (scratch / f"{alias}.py").write_text(
        f"import pathlib\n__file__ = {place!a}\nexec(compile(pathlib.Path(__file__).read_bytes(), __file__, 'exec'))\n"
    )
    importlib.invalidate_caches()
    return importlib.import_module(alias)


def _holds_us(folder: Path) -> bool:
    return folder == Path(__file__).resolve().parents[3]
