"""Finding the files to race, and what each says of itself."""

import ast
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from streamflow.bench.inside.spec import Loader
from streamflow.errors import UsageError

BASELINES = ("dali", "iterable_dataset", "process_pool", "opencv_loop", "threads")
OURS = ("threads", "process_pool")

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


def helper_files() -> tuple[str, ...]:
    return tuple(map(str, packaged_folder().glob("_[!_]*.py")))


def packaged(name: str) -> Loader:
    return _from_file(packaged_folder() / f"{name}.py", "baseline")


def find_loaders(names: Sequence[str], *, baselines: bool, pythons: Mapping[str, str] | None = None) -> list[Loader]:
    """Return the named files and folders, then the baselines that they don't already hold."""
    loaders: list[Loader] = []
    for name in names:
        path = _locate(name)
        files = [file for file in sorted(path.glob("*.py")) if file.name[0] not in "_."] if path.is_dir() else [path]
        if not files:
            raise UsageError(f"{name}: there is no .py file in this folder")
        loaders += [_from_file(file, "listed" if path.is_dir() else "named") for file in files]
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
    chosen = {name: _program(python, Path(), f"--python {name}") for name, python in (pythons or {}).items()}
    if unknown := chosen.keys() - {loader.name for loader in loaders}:
        raise UsageError(f"--python names {min(unknown)!r}, which is not among the loaders")
    return [replace(loader, python=chosen.get(loader.name, loader.python)) for loader in loaders]


def _from_file(file: Path, role: str) -> Loader:
    """Read what a file declares. It can't be imported yet, since it may be meant for another Python."""
    try:
        statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError):
        statements = []  # its run will say what is wrong
    values = {ast.unparse(each.targets[0]): each.value for each in statements if isinstance(each, ast.Assign)}
    constants = {name: value.value for name, value in values.items() if isinstance(value, ast.Constant)}
    if not isinstance(python := constants.get("RUN_WITH"), str) and "RUN_WITH" in values:
        raise UsageError(f'{file}: RUN_WITH must be plain text, such as "~/other-env/bin/python"')
    return Loader(
        file.stem,
        str(file),
        role=role,
        ours=file.parent == packaged_folder() and file.stem in OURS,
        python=_program(python, file.parent, f"{file}: RUN_WITH") if isinstance(python, str) else None,
        crops=constants.get("CENTER_CROP") is True,
        channels_first=constants.get("CHANNELS_FIRST") is True,
        reads_uploads=any(isinstance(each, ast.FunctionDef) and each.name == "read_upload" for each in statements),
    )


def _program(name: str, folder: Path, named_by: str) -> str:
    name = os.path.expanduser(name)
    # Links are not followed: that would lead out of a virtual environment.
    if not (found := shutil.which(str(folder.absolute() / name) if os.sep in name else name)):
        raise UsageError(f"{named_by} names {name}, and there is no such program")
    return os.path.abspath(found)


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
