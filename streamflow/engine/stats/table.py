"""A reading of the counters as text."""

import textwrap
from collections.abc import Collection, Sequence

from streamflow.engine.stats.cameras import saving_losses
from streamflow.engine.stats.figures import PipelineFigures, StageStats, duration
from streamflow.errors import redact

_HEADER = ("stage", "runs on", "items", "frames/s", "mean", "p99", "busy", "starved", "blocked", "queue")
_LISTED_SKIPS = 5
_NOTABLE_S = 0.2
_WIDTH = 100


def render(stats: PipelineFigures, diagnosis: str) -> str:
    if not stats.elapsed_s:
        return diagnosis
    rows = [_HEADER, *(_row(stage, stats.elapsed_s) for stage in stats.stages)]
    rate = f", {stats.fps:,.0f} frames/s" if stats.frames else ""
    lines = [f"{stats.name}: {stats.items:,} items in {stats.elapsed_s:.1f} s{rate}"]
    lines += align(rows, left=2)
    if stats.startup_s > max(_NOTABLE_S, 0.1 * stats.elapsed_s):
        lines.append(f"The first item took {duration(stats.startup_s)} of that time.")
    for stage in stats.stages:
        notes = stage_losses(stage) + (stage.remarks(stage) if stage.remarks else [])
        if notes:
            lines.append(f"{stage.name}: {', '.join(notes)}")
    for camera, figures in stats.sources.items():
        lines += [f"{camera}: {loss}" for loss in saving_losses(figures)]
    lines += [f"Skipped {path}: {cause}" for path, cause in list(stats.skipped.items())[:_LISTED_SKIPS]]
    if len(stats.skipped) > _LISTED_SKIPS:
        lines.append(f"and {len(stats.skipped) - _LISTED_SKIPS} more, in stats().skipped")
    return "\n".join(map(printable, [*lines, *textwrap.wrap(diagnosis, _WIDTH, break_on_hyphens=False)]))


def stage_losses(stage: StageStats) -> list[str]:
    losses = {"errors": stage.errors, "skipped": stage.skips}
    losses |= {"refused" if stage.kind == "requests" else "dropped": stage.drops, "timed out": stage.timeouts}
    losses |= {"cancelled": int(stage.tallies.get("cancelled", 0)), "repeated": stage.repeats}
    return [f"{count:,} {what}" for what, count in losses.items() if count]


def align(rows: Sequence[Sequence[str]], *, left: int | Collection[int], markdown: bool = False) -> list[str]:
    """Return a table's lines. Its first row is the header. `left` counts or lists the columns that are flush left."""
    from tabulate import tabulate

    cells = [[printable(cell).replace("|", r"\|") if markdown else printable(cell) for cell in row] for row in rows]
    flush_left = range(left) if isinstance(left, int) else left
    sides = ["left" if at in flush_left else "right" for at in range(len(cells[0]))]
    if markdown:
        return tabulate(cells, "firstrow", "pipe", disable_numparse=True, colalign=sides).split("\n")
    return tabulate(cells, (), "plain", disable_numparse=True, colalign=sides).split("\n")


def printable(line: str) -> str:
    """Return `line` with no password in it, and no character that could steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in redact(line))


def _row(stage: StageStats, elapsed_s: float) -> tuple[str, ...]:
    return (
        stage.name,
        stage.executor if stage.executor == "inline" else f"{stage.executor} x{stage.workers}",
        f"{stage.items:,}",
        f"{stage.frames / elapsed_s:,.0f}" if stage.frames else "-",
        duration(stage.latency.mean_s),
        duration(stage.latency.quantile(0.99)),
        f"{stage.utilization:.0%}",
        f"{stage.starved_s / elapsed_s:.0%}",
        f"{stage.blocked_s / elapsed_s:.0%}",
        f"{stage.queue_depth}/{stage.queue_capacity}",
    )
