"""Rows that aren't like for like: `threads.py` with something that buys speed, and what that costs."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import streamflow as sf
from streamflow.bench.inside.spec import Loader
from streamflow.bench.run.loaders import packaged
from streamflow.bench.run.race import Contestant, enter
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.bench.workloads.videos import BenchVideo, probe, with_copies
from streamflow.errors import UsageError
from streamflow.system import usable_cores
from streamflow.video.prepare.dataset import prepare_videos

_MOST_PREPARED = 16
_MOST_CACHED_FILES, _MOST_CACHED_BYTES = 8, 4 * 2**30


def opt_in_entries(names: Sequence[str], builder: WorkloadBuilder, scratch: Path) -> list[Contestant]:
    """Return the rows among `names` that apply to the builder's case, and do the work that they need ahead."""
    case, entries = builder.case, list[Contestant]()
    if case.never_seen:
        return entries
    one_clip_each = builder.clips_per_video == 1
    if case.workload == "clips" and one_clip_each:
        makers = {"keyframe": _keyframe, "prepare": _prepared, "cache": _cached}
        entries += [
            make(builder, Path(tempfile.mkdtemp(dir=scratch))) for name, make in makers.items() if name in names
        ]
    if "fast" in names and case.workload in ("streams", "sequences"):
        cost = "scales with fast_bilinear, which aliases like the peers' scalers"
        entries.append(enter(_threads("fast"), replace(builder, interpolation="fast_bilinear"), note=cost))
    if "quality" in names:
        cost = "decodes without the deblocking filter, so its pixels are not exact"
        entries.append(enter(_threads("quality=fast"), replace(builder, decoding={"quality": "fast"}), note=cost))
    if "fixed" in names and not case.numbers["workers"] and case.workload != "slowfast" and one_clip_each:
        cores = usable_cores()
        for workers in sorted({max(1, cores // 2), cores, 2 * cores}):
            fixed = replace(builder, case=replace(case, numbers={**case.numbers, "workers": workers}))
            entries.append(enter(_threads(f"workers={workers}"), fixed))
    if "exporter" in names:
        entries.append(enter(replace(_threads("no exporter"), unexported=True), builder))
    return entries


def _threads(variant: str) -> Loader:
    return replace(packaged("threads"), name=f"threads, {variant}", role="opt-in")


def _keyframe(builder: WorkloadBuilder, folder: Path) -> Contestant:
    coarse = replace(builder, on_keyframes=True)
    fewer, every = (
        statistics.fmean(len(one.starts(source)) for source in builder.usable()) for one in (coarse, builder)
    )
    cost = f"a clip can start at {fewer:.1f} places in a video, in place of {every:.0f}"
    return enter(_threads("keyframe"), coarse, note=cost)


def _prepared(builder: WorkloadBuilder, folder: Path) -> Contestant:
    sources = builder.usable()
    origins = list(dict.fromkeys(source.origin for source in sources))[:_MOST_PREPARED]
    start = time.perf_counter()
    report = prepare_videos(origins, folder / "prepared")
    seconds = time.perf_counter() - start
    for failure in report.failures.values():
        raise failure
    prepared = with_copies([probe(report.outputs[origin]) for origin in origins], len(sources), folder)
    cost = (
        f"re-encoded to {prepared[0].width}×{prepared[0].height} with a PSNR of {report.psnr_db:.1f} dB, in"
        f" {report.output_bytes / report.source_bytes:.2f}× the originals' bytes, and {seconds:.1f} s for"
        f" {sum(len(source.times) for source in prepared[: len(origins)]):,} frames"
    )
    return enter(_threads("prepared"), replace(builder, sources=prepared), note=cost)


def _cached(builder: WorkloadBuilder, folder: Path) -> Contestant:
    numbers = builder.case.numbers
    frame_bytes = numbers["height"] * numbers["width"] * (1 if numbers["color"] == "gray" else 3)
    sources: list[BenchVideo] = []
    for source in builder.usable()[:_MOST_CACHED_FILES]:
        if sum(len(kept.times) for kept in [*sources, source]) * frame_bytes <= _MOST_CACHED_BYTES:
            sources.append(source)
    if not sources:
        raise UsageError("--opt-in cache: these videos are too long to cache here. Shorten them with --length")
    start = time.perf_counter()
    for _ in (
        sf.clips([source.path for source in sources], frames=16, shard=False)
        | sf.decode(color=numbers["color"])
        | sf.resize(numbers["height"], numbers["width"])
        | sf.cache(folder, max_bytes=2 * _MOST_CACHED_BYTES)
    ):
        pass
    seconds = time.perf_counter() - start
    stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    original = sum(os.path.getsize(source.path) for source in sources)
    cost = (
        f"a warm cache, which the page cache holds, of every frame of {len(sources)} files: {stored / 2**20:,.0f} MiB,"
        f" or {stored / original:.0f}× their size, filled in {seconds:.1f} s"
    )
    return enter(_threads("cached"), replace(builder, sources=sources, cache=str(folder)), note=cost)
