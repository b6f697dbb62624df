"""What one rank in eight takes to give its first batch from a large manifest, and to save its state."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import streamflow as sf
from benchmarks.kit import Bench

_CAPTION = '"A person in a red coat walks a dog along the beach, and then throws ball {}"'


def inputs(bench: Bench) -> tuple[Path, int]:
    paths, rows = bench.videos((320, 180), files=bench.pick(200, 4)), bench.pick(5_000_000, 1000)
    return bench.made("train.csv", partial(_write_manifest, paths, rows)), rows


def run(bench: Bench) -> None:
    manifest, rows = inputs(bench)
    first = bench.first_item(partial(_first_batch, manifest))
    work = f"A CSV of {rows:,} rows with captions, {manifest.stat().st_size / 1e6:.0f} MB"
    figures = f"{first.seconds:.1f}", f"{first.cpu_s:.1f}", f"{first.memory_bytes / 2**20:.0f}"
    bench.table("The first batch, without imports", ["", "Seconds", "CPU seconds", "MiB"], [[work, *figures]])


def _write_manifest(paths: list[str], rows: int, manifest: Path) -> None:
    for number, path in enumerate(paths):
        os.link(path, manifest.with_name(f"{number:011}.mp4"))
    with manifest.open("w") as file:
        file.write("path,label,caption\n")
        file.writelines(f"{row % len(paths):011}.mp4,class {row % 400},{_CAPTION.format(row)}\n" for row in range(rows))


def _first_batch(manifest: Path) -> Iterator[Any]:
    loader = sf.clips(manifest, 8, sampling="random", shuffle=True, shard=(3, 8)) | sf.decode() | sf.batch(8)
    for batch in loader:
        loader.state_dict()
        yield batch
