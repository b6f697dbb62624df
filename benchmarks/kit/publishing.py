"""The figures that were last taken, and the tables in the docs that are made from them."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.kit.bench import CHECKOUT, against_target
from benchmarks.kit.headline import ROWS
from streamflow.bench.ratios import Ratio, times
from streamflow.bench.report.page import as_svg
from streamflow.bench.report.tables import Table, facts
from streamflow.bench.report.verdict import best_peer, crowding, limit_for, our_default, speed_ratio
from streamflow.bench.results import Results, Row, load_results, write_whole

DOCS = CHECKOUT / "docs"
_NAMES = {"threads": "streamflow", "torchcodec": "TorchCodec", "spdl": "SPDL", "decord2": "decord2"}
_NAMES |= {"shared_memory": "OpenCV", "kohakuclip": "KohakuClip", "limit": "Bare decoding"}


def keep_tables(name: str, about: str, tables: Sequence[Table], figures: Path) -> None:
    write_whole(figures / f"{name}.tables.json", json.dumps({"version": 1, "about": about, "tables": tables}))


def write_docs(figures: Path, docs: Path) -> None:
    """Replace what stands between `<!-- figures: NAME -->` and `<!-- end -->`, for each part that has been taken."""
    parts = {}
    if races := {row: load_results(path) for row in ROWS if (path := figures / row / "bench.json").exists()}:
        joined = replace(max(races.values(), key=lambda results: results.started), rows=[])
        for name, results in races.items():
            joined.rows += [replace(row, contest=ROWS[name].title) for row in results.rows]
        parts = _headline(joined)
        named = [row if row.ours else replace(row, loader=_NAMES.get(row.loader, row.loader)) for row in joined.rows]
        write_whole(docs / "throughput.svg", as_svg(replace(joined, rows=named)))
    if kept := sorted(figures.glob("*.tables.json")):
        parts["others"] = [line for path in kept for line in _benchmark(path)][1:]
    for page in filter(Path.exists, [docs / "performance.md", docs.parent / "README.md"]):
        text = page.read_text(encoding="utf-8")
        for name, lines in parts.items():
            block = "\n".join([f"<!-- figures: {name} -->", "", *lines, "", "<!-- end -->"])
            text = re.sub(rf"<!-- figures: {name} -->.*?<!-- end -->", block.replace("\\", r"\\"), text, flags=re.S)
        write_whole(page, text)


def _benchmark(path: Path) -> list[str]:
    stored = json.loads(path.read_bytes())
    name = path.name.partition(".")[0]
    lines = [
        "",
        f"### {name.replace('_', ' ').capitalize()}",
        "",
        f"{stored['about']} Run `python -m benchmarks {name}`.",
    ]
    for table in (Table(*parts) for parts in stored["tables"]):
        lines += ["", *table._replace(header=[table.header[0] or table.title, *table.header[1:]]).markdown()]
    return lines


def _headline(results: Results) -> dict[str, list[str]]:
    standing, speeds, notes = [], [], []
    targets = {row.title: row.target for row in ROWS.values()}
    for title, rows in results.contests().items():
        by_name = {row.loader: row for row in rows}
        speeds.append([title, *(_speed(by_name.get(name)) for name in _NAMES)])
        notes += [_note(row) for row in rows if row.races and (row.note or row.problem)]
        # KohakuClip has a column of its own, since it crops and so scales fewer pixels.
        rival = by_name.get("kohakuclip")
        ours, peer = our_default(rows), best_peer([row for row in rows if row is not rival])
        if not (ours and peer and (limit := limit_for(ours, rows))):
            standing.append([title, "not measured", *[""] * 7])
            continue
        ratio, target = speed_ratio(ours, peer), targets[title]
        met = "machine busy" if crowding(rows, int(results.machine["cores"])) else against_target(ratio, target)
        gil = "" if ours.gil_share is None else f"{ours.gil_share:.1%}"
        memory = [f"{row.mean('memory_bytes') / 2**20:,.0f}" for row in (ours, peer)]
        to_rival = _shown(speed_ratio(ours, rival)) if rival and rival.counts else ""
        figures = _shown(ratio), to_rival, f"{target:g}×, {met}", f"{ours.rate / limit.rate:.2f}", gil
        standing.append([title, _NAMES[peer.loader], *figures, *memory])
    header = ["Work", "Best of four peers", "streamflow to it", "To KohakuClip", "Target for the four"]
    header += ["Of bare decoding", "GIL share", "Our MiB", "Its MiB"]
    about = facts(results)
    tables = {
        "headline": Table("", header, standing, []),
        "summary": Table("", header[:4], [line[:4] for line in standing], []),
        "speeds": Table("", ["Frames a second", *_NAMES.values()], speeds, list(dict.fromkeys(notes))),
    }
    lines = {name: table.markdown() for name, table in tables.items() if table.cells}
    return lines | {"machine": [f"- **{name}:** {about[name]}." for name in ("Machine", "Versions", "Decoding")]}


def _note(row: Row) -> str:
    where = f' crashed on "{row.contest}"' if row.status == "crashed" else ""
    return f"{_NAMES[row.loader]}{where}: {row.problem or row.note}."


def _speed(row: Row | None) -> str:
    if row is None or row.status == "not supported":
        return ""
    return f"{row.rate:,.{int(row.rate < 100)}f}" if row.counts else row.status


def _shown(ratio: Ratio) -> str:
    return times(ratio.value) + f" ({ratio.low:.2f} to {ratio.high:.2f})" * math.isfinite(ratio.high)
