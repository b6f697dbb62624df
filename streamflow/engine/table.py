"""A reading of the counters as text."""

import textwrap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamflow.engine.stats import StageStats, Stats

_HEADER = ("stage", "runs on", "items", "frames/s", "p50", "p99", "busy", "starved", "blocked", "queue")
_LISTED_SKIPS = 5
_WIDTH = 100


def render(stats: "Stats") -> str:
    if not stats.elapsed_s:
        return stats.diagnosis
    rows = [_HEADER, *(_row(stage, stats.elapsed_s) for stage in stats.stages)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADER))]
    rate = f", {stats.fps:,.0f} frames/s" if stats.frames else ""
    lines = [f"{stats.name}: {stats.items:,} items in {stats.elapsed_s:.1f} s{rate}"]
    for row in rows:
        cells = [cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(row)]
        lines.append("  ".join(cells))
    for stage in stats.stages:
        losses = {"errors": stage.errors, "skipped": stage.skips, "dropped": stage.drops}
        notes = [f"{count:,} {what}" for what, count in losses.items() if count]
        if stage.frames and "frames_decoded" in stage.tallies:
            notes.append(f"{stage.tallies['frames_decoded'] / stage.frames:.1f} frames decoded per frame delivered")
        if stage.frames and "cache_hits" in stage.tallies:
            notes.append(f"{stage.tallies['cache_hits'] / stage.frames:.0%} of frames from the cache")
        if notes:
            lines.append(f"{stage.name}: {', '.join(notes)}")
    lines += [f"Skipped {path}: {cause}" for path, cause in list(stats.skipped.items())[:_LISTED_SKIPS]]
    if len(stats.skipped) > _LISTED_SKIPS:
        lines.append(f"and {len(stats.skipped) - _LISTED_SKIPS} more, in stats().skipped")
    return "\n".join([*lines, textwrap.fill(stats.diagnosis, _WIDTH, break_on_hyphens=False)])


def _row(stage: "StageStats", elapsed_s: float) -> tuple[str, ...]:
    return (
        stage.name,
        stage.executor if stage.executor == "inline" else f"{stage.executor} x{stage.workers}",
        f"{stage.items:,}",
        f"{stage.frames / elapsed_s:,.0f}" if stage.frames else "-",
        _duration(stage.latency.quantile(0.5)),
        _duration(stage.latency.quantile(0.99)),
        f"{stage.utilization:.0%}",
        f"{stage.starved_s / elapsed_s:.0%}",
        f"{stage.blocked_s / elapsed_s:.0%}",
        f"{stage.queue_depth}/{stage.queue_capacity}",
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"
