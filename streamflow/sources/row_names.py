"""Names that tell a dataset's rows apart, whatever their order and whichever others are listed."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128_hexdigest

from streamflow.sources.dataset.catalog import Catalog
from streamflow.sources.dataset.digests import full_name, plain_value
from streamflow.sources.dataset.fields import FRAME_COLUMNS
from streamflow.sources.dataset.files import as_prefix
from streamflow.video.io.inputs import describe, is_url, local_path
from streamflow.video.io.remote.urls import unsigned
from streamflow.video.request import cameras_of


def short_names(catalog: Catalog) -> Iterator[str]:
    """Yield each row's bounds and file name, with the folders that tell it from namesakes. They outlast a move."""
    here = as_prefix(os.getcwd())
    paths = [full_name(entry.path, here).rstrip("/") for entry in catalog.entries]
    namesakes = defaultdict(list)
    for path in paths:
        namesakes[os.path.basename(path)].append(path)
    shared = {name: os.path.commonprefix(each).rfind("/") + 1 for name, each in namesakes.items()}  # noqa: RUF071
    for path, entry in zip(paths, catalog.entries, strict=True):
        yield f"{path[shared[os.path.basename(path)] :]} {entry[2:]}"


def full_names(catalog: Catalog) -> list[str]:
    """Return a name for the frames of each row, and where rows share those, for their other columns too.

    They show no URL's secrets.
    """
    names = [_name_of_frames(catalog, row) for row in range(len(catalog.entries))]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} {_digest(catalog.entries[row].label, dict(catalog.meta(row) or {}))}"
        for row, name in enumerate(names)
    ]


def _name_of_frames(catalog: Catalog, row: int) -> str:
    path, _, *bounds = catalog.entries[row]
    meta = (catalog.frame_columns and catalog.meta(row)) or {}
    part = [*bounds, *map(meta.get, FRAME_COLUMNS), *(camera.start_s or None for camera in cameras_of(meta))]
    name = _name_of_file(path)
    return name if all(each is None for each in part) else f"{name} {json.dumps(part, default=plain_value)}"


def _name_of_file(path: str) -> str:
    if (local := local_path(path)) is not None:
        return os.path.abspath(local)
    # A URL's signature is renewed, while the rest of its query may choose the video.
    name, _, hidden = unsigned(path).partition("?") if is_url(path) else (path, "", path)
    return f"{describe(name)} {_digest(hidden)}" if hidden else describe(name)


def _digest(*values: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(values, default=plain_value, skipkeys=True).encode())
