"""The first shuffled batch of a LeRobot dataset of ten million rows, with an empty cache folder."""

import json
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import streamflow as sf
from benchmarks.kit.bench import Bench

FPS, EPISODE_ROWS, JOINTS = 30, 400, 14
_VECTORS, _COUNTS = ("observation.state", "action"), ("frame_index", "episode_index", "index", "task_index")
_GROUPS = {"a group for each episode, as recorded": 1, "a group for each file, as converted": 2500}


def loader(root: Path, cache: Path) -> Any:
    os.environ["STREAMFLOW_CACHE_DIR"] = str(cache)
    source = sf.lerobot(root, delta_timestamps={"action": [step / FPS for step in range(50)]}, shuffle=True)
    return source | sf.decode() | sf.batch(32)


def write(episodes: int, group_episodes: int, root: Path) -> None:
    """It has no cameras, since only the table grows with the rows. Each file has a tenth of them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for folder in ("data", "meta/episodes"):
        (root / folder).mkdir(parents=True)
    each, chance = episodes // 10, np.random.default_rng(0)
    for file in range(10):
        rows = np.arange(file * each * EPISODE_ROWS, (file + 1) * each * EPISODE_ROWS)
        episode, place = np.divmod(rows, EPISODE_ROWS)
        columns = dict(zip(_COUNTS, (place, episode, rows, rows * 0), strict=True)) | {
            "timestamp": np.float32(place / FPS)
        }
        for key in _VECTORS:
            columns[key] = pa.FixedSizeListArray.from_arrays(chance.random(len(rows) * JOINTS, np.float32), JOINTS)
        pq.write_table(pa.table(columns), root / f"data/0-{file}.parquet", row_group_size=group_episodes * EPISODE_ROWS)
    numbers = np.arange(episodes)
    listed = {
        "episode_index": numbers,
        "length": np.full(episodes, EPISODE_ROWS),
        "dataset_from_index": numbers * EPISODE_ROWS,
    }
    listed |= {"data/chunk_index": numbers * 0, "data/file_index": numbers // each}
    pq.write_table(pa.table(listed), root / "meta/episodes/0.parquet")
    pq.write_table(pa.table({"task_index": [0], "task": ["fold the towel"]}), root / "meta/tasks.parquet")
    features = {key: {"dtype": "float32", "shape": [JOINTS]} for key in _VECTORS}
    features |= {key: {"dtype": "int64", "shape": [1]} for key in _COUNTS} | {
        "timestamp": {"dtype": "float32", "shape": [1]}
    }
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": features,
        "data_path": "data/{chunk_index}-{file_index}.parquet",
    }
    (root / "meta/info.json").write_text(json.dumps(info))


def inputs(bench: Bench) -> dict[str, Path]:
    bench.need(find_spec("pyarrow"), "pyarrow is not installed")
    episodes = bench.pick(25_000, quick=10)
    return {name: bench.made(f"robot rows {size}", partial(write, episodes, size)) for name, size in _GROUPS.items()}


def run(bench: Bench) -> None:
    rows = []
    for number, (name, root) in enumerate(inputs(bench).items()):
        first = bench.first_item(partial(loader, root, bench.scratch / str(number)))
        rows.append([name, f"{first.seconds:.1f}", f"{first.cpu_s:.1f}", f"{first.memory_bytes / 2**20:,.0f}"])
    bench.table("To the first batch", ["Parquet with", "s", "CPU s", "peak MiB"], rows, ["The target is 5 s and 1 GB."])
