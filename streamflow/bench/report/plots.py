"""The report's plots, as SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from streamflow.bench.report.verdict import limit_for
from streamflow.bench.results import Results, Row, best_rows

WIDTH, LEFT, RIGHT, TOP, ROW = 420, 158, 58, 48, 24
INK, MUTED, GRID, OURS, PEER, WAIT = "#1c2330", "#5b6575", "#e4e7ec", "#2166c9", "#9aa4b2", "#dd6b20"
LINES = ("#dd6b20", "#1a9850", "#8e44ad", "#c0392b", "#8c6d31", "#d6409f", "#0f9aa8", "#5b6575", "#a3a800")

Scale = Callable[[float], float]


class Plot(NamedTuple):
    title: str
    height: int
    marks: list[str]

    def svg(self) -> str:
        return _svg(WIDTH, self.height, self.title, self.body())

    def body(self) -> str:
        return _text(8, 18, self.title, size=13, weight=600) + "".join(self.marks)


def throughput(contest: str, rows: list[Row]) -> Plot:
    """Bars with one deviation either way, against the limit."""
    racers = [row for row in best_rows(rows) if row.races and row.counts]
    limit = limit_for(racers[0], rows)
    x, marks, bottom = _bars_frame(
        racers, max([row.rate + row.deviation for row in racers] + [limit.rate if limit else 0])
    )
    if limit:
        marks.append(_line(x(limit.rate), TOP - 4, x(limit.rate), bottom, INK, 'stroke-dasharray="4 3"'))
        marks.append(_text(x(limit.rate), TOP - 9, f"bare decoding {limit.rate:,.0f}", anchor="middle", colour=MUTED))
    for place, row in enumerate(racers):
        y, low, high = _middle(place), x(max(0, row.rate - row.deviation)), x(row.rate + row.deviation)
        marks.append(_bar(LEFT, x(row.rate), y, OURS if row.ours else PEER, f"{row.loader} {row.setting}"))
        if row.deviation:
            marks += [_line(low, y, high, y, INK), *(_line(end, y - 3, end, y + 3, INK) for end in (low, high))]
        marks.append(_text(WIDTH - 8, y + 4, f"{row.rate:,.0f}", anchor="end"))
    return Plot(f"{contest}: {racers[0].unit}/s", bottom + 30, marks)


def wait_distribution(rows: list[Row]) -> Plot:
    racers = [row for row in best_rows(rows) if row.races and row.counts]
    spans = [[max(1e-4, row.wait_quantile(share) * 1000) for share in (0.01, 0.25, 0.5, 0.75, 0.99)] for row in racers]
    low = math.floor(math.log10(min(span[0] for span in spans)))
    high = max(low + 1, math.ceil(math.log10(max(span[-1] for span in spans))))

    def x(value: float) -> float:
        return LEFT + (math.log10(value) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    marks, bottom = _rows_frame(racers, x, [10.0**power for power in range(low, high + 1)])
    marks.append(_text(8, 35, "median, middle half, and 1st to 99th percentile", colour=MUTED))
    for place, (row, (least, lower, median, upper, most)) in enumerate(zip(racers, spans, strict=True)):
        y = _middle(place)
        marks.append(_line(x(least), y, x(most), y, MUTED))
        marks.append(_bar(x(lower), x(upper), y, OURS if row.ours else PEER, f"p99 {most:,.2f} ms"))
        marks.append(_line(x(median), y - 9, x(median), y + 9, INK, 'stroke-width="2"'))
        marks.append(_text(WIDTH - 8, y + 4, _short(median), anchor="end"))
    return Plot("Wait for a batch, ms", bottom + 30, marks)


def wait_against_step(rows: list[Row]) -> Plot:
    shown = [row for row in best_rows(rows) if row.counts and row.role not in ("limit", "opt-in")]
    parts = [(row.per_batch("step_s") * 1000, row.per_batch("wait_s") * 1000) for row in shown]
    x, marks, bottom = _bars_frame(shown, max(map(sum, parts)))
    for place, (step, wait) in enumerate(parts):
        y = _middle(place)
        marks.append(_bar(LEFT, x(step), y, PEER, f"step {step:,.1f} ms"))
        marks.append(_bar(x(step), x(step + wait), y, WAIT, f"wait {wait:,.1f} ms"))
        marks.append(_text(WIDTH - 8, y + 4, _short(step + wait), anchor="end"))
    for left, name, colour in ((LEFT, "step", PEER), (LEFT + 60, "wait", WAIT)):
        marks += [_bar(left, left + 12, 32, colour, name, 10), _text(left + 17, 36, name, colour=MUTED)]
    return Plot("One iteration, ms", bottom + 30, marks)


def sweep_curve(name: str, rows: list[Row]) -> Plot:
    """Each loader's best rate at each value of the number `name`."""
    rows = [row for row in rows if row.counts and (row.races or row.role == "limit")]
    values, loaders = sorted({row.numbers[name] for row in rows}), list(dict.fromkeys(row.loader for row in rows))
    ticks = _ticks(max(row.rate + row.deviation for row in rows))
    left, right, top, bottom = 48, WIDTH - 150, 40, max(230, 50 + 18 * len(loaders))
    xs = {
        value: left + 14 + place * (right - left - 28) / max(1, len(values) - 1) for place, value in enumerate(values)
    }

    def y(rate: float) -> float:
        return bottom - max(0, rate) / ticks[-1] * (bottom - top)

    marks = [_line(left, y(tick), right, y(tick), GRID) for tick in ticks]
    marks += [_text(left - 6, y(tick) + 4, _short(tick), anchor="end", colour=MUTED) for tick in ticks]
    marks += [_text(at, bottom + 17, str(value), anchor="middle", colour=MUTED) for value, at in xs.items()]
    for place, loader in enumerate(loaders):
        colour = {"limit": INK, "threads": OURS}.get(loader, LINES[(place - 1) % len(LINES)])
        style = 'stroke-width="2"' + ' stroke-dasharray="4 3"' * (loader == "limit")
        points = [
            (xs[value], best[0])
            for value in values
            if (best := best_rows([row for row in rows if row.loader == loader and row.numbers[name] == value]))
        ]
        path = " ".join(f"{at:.1f},{y(row.rate):.1f}" for at, row in points)
        marks.append(f'<polyline points="{path}" fill="none" stroke="{colour}" {style}/>')
        for at, row in points:
            marks.append(_line(at, y(row.rate - row.deviation), at, y(row.rate + row.deviation), colour))
            hint = escape(f"{loader}, {row.setting}: {row.rate:,.0f}")
            marks.append(
                f'<circle cx="{at:.1f}" cy="{y(row.rate):.1f}" r="3.5" fill="{colour}"><title>{hint}</title></circle>'
            )
        key = top + 4 + 18 * place
        marks += [_line(right + 12, key, right + 30, key, colour, style), _text(right + 36, key + 4, _cut(loader, 16))]
    return Plot(
        f"{rows[0].unit.capitalize()}/s by {name.replace('_', ' ')}, at the best of the rest", bottom + 30, marks
    )


def throughput_figure(results: Results) -> str:
    """Return the throughput plots of the video contests, or else of the others, as one SVG file."""
    contests = {name: rows for name, rows in results.contests().items() if any(r.races and r.counts for r in rows)}
    contests = {name: rows for name, rows in contests.items() if rows[0].unit == "frames"} or contests
    plots = [throughput(contest, rows) for contest, rows in contests.items()]
    across, height = min(2, max(1, len(plots))), max((plot.height for plot in plots), default=0) + 10
    body = "".join(
        f'<g transform="translate({n % across * (WIDTH + 20) + 6} {n // across * height + 6})">{plot.body()}</g>'
        for n, plot in enumerate(plots)
    )
    bottom, machine = math.ceil(len(plots) / across) * height + 16, results.machine
    caption = f"Mean ± deviation. {machine['CPU']}, {machine['cores']} cores, GPU: {machine['GPU']}."
    body += _text(14, bottom, caption, colour=MUTED)
    return _svg(across * (WIDTH + 20) - 8, bottom + 14, "Throughput of video loaders", body) + "\n"


def _bars_frame(rows: Sequence[Row], most: float) -> tuple[Scale, list[str], int]:
    ticks = _ticks(most)

    def x(value: float) -> float:
        return LEFT + value / ticks[-1] * (WIDTH - LEFT - RIGHT)

    return x, *_rows_frame(rows, x, ticks)


def _rows_frame(rows: Sequence[Row], x: Scale, ticks: Sequence[float]) -> tuple[list[str], int]:
    bottom = TOP + ROW * len(rows)
    marks = [_line(x(tick), TOP - 2, x(tick), bottom, GRID) for tick in ticks]
    marks += [_text(x(tick), bottom + 16, _short(tick), anchor="middle", colour=MUTED) for tick in ticks]
    names = [_cut(row.label, 24) for row in rows]
    marks += [_text(LEFT - 8, _middle(place) + 4, name, anchor="end") for place, name in enumerate(names)]
    return marks, bottom


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if most <= 5 * power * factor)
    return [step * number for number in range(math.ceil(most / step) + 1)]


def _middle(place: int) -> float:
    return TOP + ROW * (place + 0.5)


def _short(value: float) -> str:
    if value >= 10_000:
        return f"{value / 1e6:.3g}M" if value >= 1e6 else f"{value / 1e3:.3g}k"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cut(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most - 1]}…"


def _svg(width: int, height: int, title: str, body: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
        f' role="img" aria-label="{escape(title)}" font-family="system-ui, sans-serif">'
        f'<rect width="100%" height="100%" rx="6" fill="#fff"/>{body}</svg>'
    )


def _text(
    x: float, y: float, text: str, *, anchor: str = "start", colour: str = INK, size: int = 12, weight: int = 400
) -> str:
    style = f'text-anchor="{anchor}" fill="{colour}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, style: str = "") -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}" {style}/>'


def _bar(start: float, end: float, y: float, colour: str, hint: str, height: int = 14) -> str:
    box = f'x="{start:.1f}" y="{y - height / 2:.1f}" width="{max(1, end - start):.1f}" height="{height}"'
    return f'<rect {box} rx="2" fill="{colour}"><title>{escape(hint)}</title></rect>'
