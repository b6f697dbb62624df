"""The report's plots, as the SVG elements that `plot.jinja` writes out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from streamflow.bench.ratios import times
from streamflow.bench.report.verdict import Answer, limit_for
from streamflow.bench.results import Results, Row, best_rows

WIDTH, LEFT, RIGHT, TOP, ROW = 420, 158, 58, 48, 24
INK, MUTED, GRID, OURS, PEER, WAIT = "#1c2330", "#5b6575", "#e4e7ec", "#2166c9", "#9aa4b2", "#dd6b20"
LINES = ("#dd6b20", "#1a9850", "#8e44ad", "#c0392b", "#8c6d31", "#d6409f", "#0f9aa8", "#5b6575", "#a3a800")

Scale = Callable[[float], float]


class Mark(NamedTuple):
    tag: str
    attributes: dict[str, Any]
    text: str = ""
    inner: Sequence[Any] = ()  # of marks


class Plot(NamedTuple):
    title: str
    height: int
    marks: list[Mark]
    width: int = WIDTH


def interval(answer: Answer) -> Plot | None:
    """A verdict's ratio with its interval, beside the line at which both are equally fast."""
    if not (ratio := answer.ratio) or math.isinf(ratio.high):
        return None
    width, reach = 340, 1.25 * max(0.2, math.log(ratio.high), -math.log(ratio.low))

    def x(value: float) -> float:
        return width / 2 * (1 + math.log(value) / reach)

    label = f"{times(ratio.value)} ({times(ratio.low)[:-1]} to {times(ratio.high)[:-1]})"
    marks = [_line(4, 34, width - 4, 34, GRID, stroke_width=2), _line(x(1), 24, x(1), 44, INK)]
    marks += [_bar(x(ratio.low), x(ratio.high), 34, OURS, "95% interval", 10)]
    marks += [_mark("circle", cx=x(ratio.value), cy=34, r=3, fill=INK)]
    marks += [_text(min(max(x(ratio.value), 80), width - 80), 17, label, anchor="middle", size=14, weight=600)]
    for at, text, anchor in ((4, "slower", "start"), (x(1), "as fast", "middle"), (width - 4, "faster", "end")):
        marks.append(_text(at, 58, text, anchor=anchor, colour=MUTED))
    return Plot(f"The ratio, with its 95% interval: {label}", 66, marks, width)


def throughput(contest: str, rows: list[Row]) -> Plot:
    """Bars with one deviation either way, against the limit."""
    racers = [row for row in best_rows(rows) if row.races and row.counts]
    limit = limit_for(racers[0], rows)
    x, marks, bottom = _bars_frame(
        racers, max([row.rate + row.deviation for row in racers] + [limit.rate if limit else 0])
    )
    if limit:
        marks.append(_line(x(limit.rate), TOP - 4, x(limit.rate), bottom, INK, stroke_dasharray="4 3"))
        marks.append(_text(x(limit.rate), TOP - 9, f"bare decoding {limit.rate:,.0f}", anchor="middle", colour=MUTED))
    for place, row in enumerate(racers):
        y, low, high = _middle(place), x(max(0, row.rate - row.deviation)), x(row.rate + row.deviation)
        marks.append(_bar(LEFT, x(row.rate), y, OURS if row.ours else PEER, f"{row.loader} {row.setting}"))
        if row.deviation:
            marks += [_line(low, y, high, y, INK), *(_line(end, y - 3, end, y + 3, INK) for end in (low, high))]
        marks.append(_text(WIDTH - 8, y + 4, f"{row.rate:,.0f}", anchor="end"))
    return _titled(f"{contest}: {racers[0].unit}/s", bottom + 30, marks)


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
        marks.append(_line(x(median), y - 9, x(median), y + 9, INK, stroke_width=2))
        marks.append(_text(WIDTH - 8, y + 4, _short(median), anchor="end"))
    return _titled("Wait for a batch, ms", bottom + 30, marks)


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
    return _titled("One iteration, ms", bottom + 30, marks)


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
        style = {"stroke_width": 2, "stroke_dasharray": "4 3" if loader == "limit" else None}
        points = [
            (xs[value], best[0])
            for value in values
            if (best := best_rows([row for row in rows if row.loader == loader and row.numbers[name] == value]))
        ]
        path = " ".join(f"{at:.1f},{y(row.rate):.1f}" for at, row in points)
        marks.append(_mark("polyline", points=path, fill="none", stroke=colour, **style))
        for at, row in points:
            marks.append(_line(at, y(row.rate - row.deviation), at, y(row.rate + row.deviation), colour))
            hint = f"{loader}, {row.setting}: {row.rate:,.0f}"
            marks.append(_mark("circle", hint, cx=at, cy=y(row.rate), r=3.5, fill=colour))
        key = top + 4 + 18 * place
        marks += [
            _line(right + 12, key, right + 30, key, colour, **style),
            _text(right + 36, key + 4, _cut(loader, 16)),
        ]
    return _titled(
        f"{rows[0].unit.capitalize()}/s by {name.replace('_', ' ')}, at the best of the rest", bottom + 30, marks
    )


def throughput_figure(results: Results) -> Plot:
    """Return the throughput plots of the video contests, or else of the others, as one."""
    contests = {name: rows for name, rows in results.contests().items() if any(r.races and r.counts for r in rows)}
    contests = {name: rows for name, rows in contests.items() if rows[0].unit == "frames"} or contests
    plots = [throughput(contest, rows) for contest, rows in contests.items()]
    across, top, marks = min(2, max(1, len(plots))), 6, list[Mark]()
    for line in (plots[first : first + across] for first in range(0, len(plots), across)):
        for at, plot in enumerate(line):
            marks.append(Mark("g", {"transform": f"translate({at * (WIDTH + 20) + 6} {top})"}, inner=plot.marks))
        top += max(plot.height for plot in line) + 10
    machine = results.machine
    marks.append(
        _text(14, top + 10, f"{machine['CPU']}, {machine['cores']} cores, GPU: {machine['GPU']}.", colour=MUTED)
    )
    return Plot("Throughput of video loaders", top + 24, marks, across * (WIDTH + 20) - 8)


def _bars_frame(rows: Sequence[Row], most: float) -> tuple[Scale, list[Mark], int]:
    ticks = _ticks(most)

    def x(value: float) -> float:
        return LEFT + value / ticks[-1] * (WIDTH - LEFT - RIGHT)

    return x, *_rows_frame(rows, x, ticks)


def _rows_frame(rows: Sequence[Row], x: Scale, ticks: Sequence[float]) -> tuple[list[Mark], int]:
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


def _titled(title: str, height: int, marks: list[Mark]) -> Plot:
    return Plot(title, height, [_text(8, 18, title, size=13, weight=600), *marks])


def _mark(tag: str, hint: str = "", /, **attributes: Any) -> Mark:
    named = {name.replace("_", "-"): round(v, 1) if isinstance(v, float) else v for name, v in attributes.items()}
    return Mark(tag, named, inner=[Mark("title", {}, hint)] * bool(hint))


def _text(
    x: float, y: float, text: str, *, anchor: str = "start", colour: str = INK, size: int = 12, weight: int = 400
) -> Mark:
    return _mark("text", x=x, y=y, text_anchor=anchor, fill=colour, font_size=size, font_weight=weight)._replace(
        text=text
    )


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, **style: Any) -> Mark:
    return _mark("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=colour, **style)


def _bar(start: float, end: float, y: float, colour: str, hint: str, height: int = 14) -> Mark:
    return _mark("rect", hint, x=start, y=y - height / 2, width=max(1, end - start), height=height, rx=2, fill=colour)
