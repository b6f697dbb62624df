"""The results as tables, and those as text, Markdown and CSV."""

import csv
import io
import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from streamflow.bench.ratios import Ratio, times
from streamflow.bench.report.verdict import (
    answers,
    best_peer,
    crowding,
    details,
    limit_for,
    model_alone_for,
    our_default,
    speed_ratio,
)
from streamflow.bench.results import Results, Row, best_rows
from streamflow.engine.stats.table import align, printable

_NAMES = ("loader", "setting", "workload", "best peer", "verdict")


class Table(NamedTuple):
    title: str
    header: list[str]
    cells: list[list[str]]
    notes: list[str]

    @property
    def name_columns(self) -> list[int]:
        return [at for at, name in enumerate(self.header) if not at or name.lower() in _NAMES]

    def text(self) -> list[str]:
        lines = align([self.header, *self.cells], left=self.name_columns)
        return [self.title, *(f"  {line}" for line in lines), *(f"  - {note}" for note in self.notes)]

    def markdown(self) -> list[str]:
        cells = [[_plain(cell).replace(r"\|", "|") for cell in line] for line in (self.header, *self.cells)]
        return [*align(cells, left=self.name_columns, markdown=True), *_bullets(self.notes)]


def facts(results: Results) -> dict[str, str]:
    """Return what a reader needs to judge the figures, or to take them again."""
    settings, source = results.settings, results.input
    lines = {
        "Command": results.command,
        "Machine": ", ".join(f"{name}: {value}" for name, value in results.machine.items()),
        "Versions": ", ".join(f"{name} {version}" for name, version in results.versions.items()),
    }
    if "decoding" in settings:
        lines["Decoding"] = f"streamflow uses {settings['decoding']}"
    for number, each in enumerate([source, *source.get("others", [])] if source else [], 1):
        lines[f"Input {number}" if "others" in source else "Input"] = _input(each)
    lines["Method"] = (
        f"{_method(results)}, after a warm-up of {settings['warmup']:g} s; batches end on {settings['device']}"
        + f"; each batch goes through a training step of the model {settings['model']}" * bool(settings["model"])
    )
    if source:
        lines["Scaling"] = "streamflow antialiases (area); the packaged peers use their fastest scalers, which don't"
    if "own_memory" in settings:
        lines["Memory"] = "what a loader's processes take beyond Python and torch, with shared memory counted once"
    if results.notes or not results.complete:
        lines["Notes"] = " ".join(results.notes + ["The benchmark was interrupted."] * (not results.complete))
    return lines


def _input(source: dict[str, Any]) -> str:
    kinds = Counter(kind.partition(" at ")[0] for kind in source["kinds"])
    named = [kind for kind in source["kinds"] if kinds[kind.partition(" at ")[0]] == 1]
    named += [f"{kind} at {count} frame rates" for kind, count in kinds.items() if count > 1]
    copies = f", copied to make {source['files']} files" * (source["files"] > source["videos"])
    return (
        f"{source['origin']}. {_count(source['videos'], 'video')} with {source['frames']:,} frames{copies}:"
        f" {'; '.join(named[:4])}{'; and others' * (len(named) > 4)}. {source['megabits_per_second']:g} Mbit/s,"
        f" a keyframe every {source['keyframe_spacing']:.0f} frames"
    )


def _method(results: Results) -> str:
    settings = results.settings
    caches = "warm indexes" if settings.get("warm_indexes") else "empty caches"
    if "turn" not in settings:
        runs = f"{_count(settings['repeats'], 'run')} of at least {settings['seconds']:g} s"
        return f"{runs} for each row, one after another, each in a new process with {caches}"
    timed = f"is timed in turns for about {settings['seconds']:g} s"
    return f"in each run, every loader is a new process with {caches}, and {timed}"


def _turns(rows: list[Row]) -> list[str]:
    """Return a note on how these rows were timed."""
    samples = max((row.samples for row in rows), key=len)
    if not (turns := sum(len(sample.turns) for sample in samples)):
        return []
    long = sum(len(sample.turns) for sample in samples if sample.unbroken)
    kinds = [_count(turns - long, "short turn")] * (turns > long) + [_count(long, "unbroken turn")] * bool(long)
    return [f"Each row had {_count(len(samples), 'run')}, with {' and '.join(kinds)} in all"]


def contest_tables(contest: str, rows: list[Row]) -> list[Table]:
    """Return the like-for-like table, then that of the opt-in rows if there are any."""
    unit, peer = rows[0].unit, best_peer(rows)
    columns: dict[str, Callable[[Row], str]] = {f"{unit}/s": _speed}
    if unit == "items":
        columns["µs an item"] = lambda row: f"{1e6 / row.rate:,.2f}"
    if peer:
        columns["to best peer"] = lambda row: times(row.rate / peer.rate)
        columns["95% interval"] = lambda row: "" if row is peer else _interval(speed_ratio(row, peer))
    if any(row.role == "limit" and row.counts for row in rows):
        columns["of limit"] = lambda row: f"{row.rate / (limit_for(row, rows) or row).rate:.2f}"
    columns["wait p50 ms"] = lambda row: _ms(row.wait_quantile(0.5))
    columns["wait p99 ms"] = lambda row: _ms(row.wait_quantile(0.99))
    if any(row.samples and row.mean("step_s") for row in rows):
        columns["wait + step ms"] = lambda row: f"{_ms(row.per_batch('wait_s'))} + {_ms(row.per_batch('step_s'))}"
    if any(row.role == "model" and row.counts for row in rows):
        columns["step to alone"] = lambda row: _slowdown(row, rows)
    columns["first batch s"] = lambda row: f"{row.mean('first_batch_s'):.2f}"
    scale, small = (1e6, "µs/item") if unit == "items" else (1e3, "ms/frame")
    columns[f"CPU {small}"] = lambda row: f"{row.mean('cpu_s') / row.mean('units') * scale:,.2f}"
    if any(row.gil_share is not None for row in rows):
        columns["GIL share"] = _gil
    columns["peak MiB"] = _mib

    def table(title: str, members: list[Row]) -> Table:
        swept = ["setting"] * any(row.setting for row in members)
        cells = [
            [row.label if row.status == "ok" or not row.samples else f"{row.label} ({row.status})"]
            + [row.setting] * bool(swept)
            + ([value(row) for value in columns.values()] if row.samples else [row.status] + [""] * (len(columns) - 1))
            for row in members
        ]
        notes = [f"{row.loader}: {row.note}" for row in members if row.note and row.status != "not supported"]
        notes += [f"{row.loader}: {row.problem}" for row in members if row.problem]
        notes += _turns(members) if members and members[0].role != "opt-in" else []
        return Table(title, ["loader", *swept, *columns], cells, list(dict.fromkeys(notes)))

    settings = list(dict.fromkeys(row.setting for row in rows))
    ordered = sorted(
        rows, key=lambda r: (settings.index(r.setting), not r.races, not r.counts, -r.rate if r.samples else 0)
    )
    tables = [table(f"{contest}: {_shape(rows)}", [row for row in ordered if row.role != "opt-in"])]
    if extras := [row for row in rows if row.role == "opt-in"]:
        tables.append(table(f"{contest}, opt-in: not like for like", extras))
    return tables


def overview(results: Results) -> Table | None:
    """Return every loader against every contest, each at its best setting, if there are several to set side by side."""
    contests = {name: best_rows(rows) for name, rows in results.contests().items() if rows[0].unit == "frames"}
    if len(contests) < 2 and not any(row.setting for rows in contests.values() for row in rows):
        return None
    rows = sorted((row for rows in contests.values() for row in rows), key=lambda row: (not row.races, not row.ours))

    def cell(loader: str, rows: list[Row]) -> str:
        row, peer = next((row for row in rows if row.label == loader), None), best_peer(rows)
        if row is None or not row.counts:
            return row.status if row else ""
        ratio = f" ({times(row.rate / peer.rate)})" if peer else ""
        return _speed(row) + ratio + f" at {row.setting}" * bool(row.setting)

    loaders = dict.fromkeys(row.label for row in rows if row.role != "opt-in")
    cells = [[loader, *(cell(loader, rows) for rows in contests.values())] for loader in loaders]
    return Table("Frames/s, and the ratio to the best peer", ["loader", *contests], cells, [])


def standing(results: Results) -> Table | None:
    """Return streamflow's default against the best peer, with a line for each contest of video."""
    cells = []
    for contest, rows in results.contests().items():
        ours, peer = our_default(rows), best_peer(rows)
        if ours and peer and (limit := limit_for(ours, rows)):
            ratio, busy = speed_ratio(ours, peer), crowding(rows, int(results.machine["cores"]))
            figures = times(ratio.value), _interval(ratio), "machine busy" if busy else ratio.judgement
            cells.append([contest, peer.loader, *figures, f"{ours.rate / limit.rate:.2f}", _gil(ours)])
            cells[-1] += [_mib(ours), _mib(peer)]
    header = ["workload", "best peer", "ratio", "95% interval", "verdict", "of bare decoding", "GIL share"]
    header += ["peak MiB", "peer's MiB"]
    return Table("streamflow threads against the best peer", header, cells, []) if cells else None


def summaries(results: Results) -> list[Table]:
    several = len(results.contests()) > 1 or any("video_size" in row.numbers for row in results.rows)
    return [table for table in (overview(results), standing(results) if several else None) if table]


def as_text(results: Results) -> str:
    lines, findings = [], details(results)
    for contest, answer in answers(results).items():
        lines += [
            "",
            f"Verdict on {contest}",
            *(f"  {line}" for line in [answer.opening, *textwrap.wrap(answer.reason, 110)]),
        ]
    for contest, rows in results.contests().items():
        lines += [line for table in contest_tables(contest, rows) for line in ["", *table.text()]]
        lines += [""] * bool(findings[contest]) + [f"  {sentence}" for sentence in findings[contest]]
    lines += [line for table in summaries(results) for line in ["", *table.text()]]
    return "\n".join(map(printable, lines)) + "\n"


def as_markdown(results: Results, changes: Sequence[str] = ()) -> str:
    def table_lines(table: Table) -> list[str]:
        return ["", f"## {_plain(table.title)}", "", *table.markdown()]

    lines, findings = ["# Video loader benchmark"], details(results)
    for contest, answer in answers(results).items():
        lines += ["", f"**Verdict on {_plain(contest)}.** {_plain(str(answer))}"]
    lines += [line for table in summaries(results) for line in table_lines(table)]
    for contest, rows in results.contests().items():
        lines += [line for table in contest_tables(contest, rows) for line in table_lines(table)]
        lines += _bullets(findings[contest])
    lines += ["", "## Changes", *_bullets(changes)] if changes else []
    lines += ["", "## How it was measured", ""]
    lines += [f"- **{name}:** {_plain(text)}" for name, text in facts(results).items()]
    return "\n".join(lines) + "\n"


def as_csv(results: Results) -> str:
    """Return one line for each run, and one for each loader that has none."""
    names = list(dict.fromkeys(name for row in results.rows for name in row.numbers))
    measures = ["rate", "seconds", "batches", "wait_s", "step_s", "first_batch_s", "cpu_s", "memory_bytes"]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["workload", "loader", "role", "status", *names, "run", *measures, "unit", "note", "problem"])
    for row in (row for rows in results.contests().values() for row in rows):
        runs = [[run, *(getattr(sample, name) for name in measures)] for run, sample in enumerate(row.samples, 1)]
        for run in runs or [[""] * (1 + len(measures))]:
            cells = [row.workload, row.loader, row.role, row.status, *map(row.numbers.get, names), *run, row.unit]
            writer.writerow(map(_no_formula, [*cells, row.note, row.problem]))
    return text.getvalue()


def _shape(rows: list[Row]) -> str:
    numbers = [row.numbers for row in rows if row.role != "opt-in"] or [rows[0].numbers]

    def value(name: str) -> str:
        return "/".join(dict.fromkeys(str(one[name]) for one in numbers))

    if rows[0].workload == "items":
        return f"batches of {value('batch_size')}"
    spacing = f" at stride {value('stride')}" if "stride" in numbers[0] else ""
    spacing += f" at {numbers[0]['fps']:g} fps" if "fps" in numbers[0] else ""
    kind = {"streams": "slots", "upload": "MP4 in memory"}.get(rows[0].workload, "clips")
    clips = f"{value('batch_size')} {kind}"
    picture = f"{value('color')} {value('height')}×{value('width')}"
    picture += f" from {numbers[0]['video_size'].replace('x', '×')} video" if "video_size" in numbers[0] else ""
    return f"{clips} × {value('frames')} frames{spacing}, {picture}, {numbers[0].get('layout', 'BTHWC')}"


def _speed(row: Row) -> str:
    places = int(row.rate < 100)
    return f"{row.rate:,.{places}f}" + f" ± {row.deviation:,.{places}f}" * (len(row.samples) > 1)


def _interval(ratio: Ratio) -> str:
    return "" if math.isinf(ratio.high) else f"{times(ratio.low)[:-1]} to {times(ratio.high)[:-1]}"


def _mib(row: Row) -> str:
    return f"{max(sample.memory_bytes for sample in row.samples) / 2**20:,.0f}"


def _gil(row: Row) -> str:
    return "" if row.gil_share is None else f"{row.gil_share:.1%}"


def _slowdown(row: Row, rows: list[Row]) -> str:
    alone = model_alone_for(row, rows)
    return times(row.per_batch("step_s") / alone.per_batch("step_s")) if alone and row.role != "limit" else ""


def _bullets(sentences: Iterable[str]) -> list[str]:
    items = [f"- {_plain(sentence)}" for sentence in sentences]
    return ["", *items] if items else []


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 0.001 else 1}f}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _plain(text: str) -> str:
    """Return `text` so that Markdown shows it as it is. An underscore inside a word needs nothing."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _no_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
