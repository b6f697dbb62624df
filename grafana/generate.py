"""Writes the dashboards. After a change here, run `python grafana/generate.py`; a test holds the JSON to this file."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

FOLDER = Path(__file__).parent / "dashboards"
DATA_SOURCE = options.DataSourceRef("prometheus", "${datasource}")

# `doublequote` quotes and escapes a value, and `=` is no pattern, so a user's name stays text.
INSTANCE = "instance=${instance:doublequote}"
PIPELINE = f"{INSTANCE}, pipeline=${{pipeline:doublequote}}"
WORKLOAD = f"{INSTANCE}, workload=${{workload:doublequote}}"
# For several at once. `regex` escapes each value, and a quote between backticks is text. Pipelines have no backticks.
INSTANCES = "instance=~`${instance:regex}`"
PIPELINES = f"{INSTANCES}, pipeline=~`${{pipeline:regex}}`"


def now(metric, chosen=PIPELINE):
    return f"streamflow_{metric}{{{chosen}}}"


def rate(metric, chosen=PIPELINE):
    return f"rate({now(metric, chosen)}[$__rate_interval])"


def quantile(share, histogram, chosen=PIPELINE):
    return f"histogram_quantile({share}, {rate(f'{histogram}_latency_seconds_bucket', chosen)})"


def utilisation(chosen=PIPELINE):
    """A call is in busy time only once it has returned, so one that hangs is added."""
    done = f"{rate('stage_busy_seconds_total', chosen)} / ({rate('stage_worker_seconds_total', chosen)} > 0)"
    return f"clamp_max({done} + {now('stage_long_calls', chosen)} / {now('stage_workers', chosen)}, 1)"


def latest(metric):
    """A benchmark's figure, which should stay on show after the benchmark has ended."""
    return f"last_over_time(streamflow_bench_{metric}{{{WORKLOAD}}}[$__range])"


def panel(builder, title, description, unit, queries, *, span, height, instant):
    builder.title(title).description(description).datasource(DATA_SOURCE).unit(unit).span(span).height(height)
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).datasource(DATA_SOURCE).expr(expression).legend_format(legend)
        builder.with_target(query.instant() if instant else query.range())
    return builder.min(0).max(1) if unit == "percentunit" else builder.min(0)


def colors(base, *steps):
    thresholds = [model.Threshold(None, base), *(model.Threshold(value, color) for value, color in steps)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def last_value():
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def figure(title, description, unit, expression, *, span=4, legend=""):
    built = panel(stat.Panel(), title, description, unit, {legend: expression}, span=span, height=5, instant=True)
    return built.reduce_options(last_value()).graph_mode(options.BigValueGraphMode.NONE).thresholds(colors("text"))


def words(title, description, metric, label, *, span):
    """Show, as text, the label of the one series that is 1."""
    built = figure(title, description, "none", f"{now(metric)} == 1", span=span, legend=f"{{{{{label}}}}}")
    return built.text_mode(options.BigValueTextMode.NAME).no_value("not run yet")


def lines(title, description, queries, *, span, empty):
    """Show one line of text for each series."""
    built = panel(stat.Panel(), title, description, "none", queries, span=span, height=7, instant=True)
    built.reduce_options(last_value()).graph_mode(options.BigValueGraphMode.NONE).thresholds(colors("text"))
    built.orientation(options.VizOrientation.HORIZONTAL).text(common.VizTextDisplayOptions().value_size(14))
    return built.text_mode(options.BigValueTextMode.NAME).no_value(empty)


def graph(title, description, unit, queries, *, span=8):
    built = panel(timeseries.Panel(), title, description, unit, queries, span=span, height=8, instant=False)
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    return built.legend(legend.placement(options.LegendPlacement.BOTTOM)).tooltip(tooltip).line_width(2)


def by_stage(title, description, unit, expression):
    return graph(title, description, unit, {"{{stage}}": expression})


def by_branch(title, description, unit, expression):
    return graph(title, description, unit, {"{{instance}} {{pipeline}} {{source}}": expression})


def by_camera(title, description, unit, expression):
    return graph(title, description, unit, {"{{instance}} {{source}}": of_chosen_cameras(expression)})


def of_chosen_cameras(expression):
    """A camera's connection is reported under just one of the branches that read it, which may not be a chosen one."""
    return f"({expression}) and on (instance, source) {now('source_drops_total', PIPELINES)}"


def by_loader(title, description, unit, expression):
    # Less than half a second of timing may hold nothing but a prefetched batch.
    fair = f"({expression}) and {latest('measured_seconds_total')} > 0.5 unless {latest('failed')} == 1"
    queries = {"{{loader}}": f"sort_desc({fair})"}
    built = panel(bargauge.Panel(), title, description, unit, queries, span=12, height=9, instant=True)
    built.orientation(options.VizOrientation.HORIZONTAL).display_mode(options.BarGaugeDisplayMode.BASIC)
    return built.reduce_options(last_value()).thresholds(colors("blue")).display_name("${__field.labels.loader}")


def choice(label, series, several):
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(DATA_SOURCE)
    variable.query(f"label_values({series}, {label})").sort(model.VariableSort.ALPHABETICAL_ASC)
    if several:
        variable.multi(True).include_all(True).current(model.VariableOption(selected=True, text="All", value="$__all"))
    return variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def page(name, title, series, label, rows, *, since="now-5m", several=False):
    """Return a dashboard on which the user picks one or `several` instances of `series`, and then of its `label`."""
    metric, *matchers = series
    board = dashboard.Dashboard(f"streamflow: {title}").uid(f"streamflow-{name}").tags(["streamflow"])
    board.refresh("5s").time(since, "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.timepicker(dashboard.TimePicker().refresh_intervals(["5s", "30s", "1m"]))
    board.link(dashboard.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags(["streamflow"]))
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    board.with_variable(choice("instance", now(metric, ", ".join(matchers)).removesuffix("{}"), several))
    board.with_variable(choice(label, now(metric, ", ".join([*matchers, INSTANCES if several else INSTANCE])), several))
    numbers = iter(range(1, 100))
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading).id(next(numbers)))
        for each in panels:
            board.with_panel(each.id(next(numbers)))
    return board


def delivered_fps(expression):
    return figure("Frames a second", "Frames that the consumer received.", "short", expression)


def verdict():
    return [
        words("Bottleneck", "What limited the pipeline in its last seconds of running.", "bottleneck", "stage", span=4),
        words(
            "Next step", "The process's live page has the settings to change.", "bottleneck_cause", "next_step", span=12
        ),
    ]


def end_to_end():
    queries = {f"p{percent}": quantile(percent / 100, "end_to_end") for percent in (50, 95, 99)}
    return graph("End-to-end latency", "From the source to the consumer, queues included.", "s", queries)


def pipeline_dashboard():
    waits = f"{rate('consumer_wait_seconds_total')} / ({rate('running_seconds_total')} > 0)"
    wait = figure("Consumer waits", "The share of its time that the consumer waits.", "percentunit", waits)
    wait.thresholds(colors("green", (0.1, "orange"), (0.25, "red"))).color_mode(options.BigValueColorMode.BACKGROUND)
    fill = f"{now('stage_queue_depth')} / ({now('stage_queue_capacity')} > 0)"
    losses = {f"{{{{stage}}}} {kind}": rate(f"stage_{kind}_total") for kind in ("errors", "skips", "drops", "timeouts")}
    delivery = {"frames": rate("delivered_frames_total"), "items": rate("delivered_items_total")}
    rows = {
        "At a glance": [delivered_fps(rate("delivered_frames_total")), wait.no_value("stopped"), *verdict()],
        "Stages": [
            by_stage("Frames a second by stage", "Frames that each gave out.", "short", rate("stage_frames_total")),
            by_stage(
                "Utilisation", "The share of its workers' time that the stage used.", "percentunit", utilisation()
            ),
            by_stage("Queue fill", "Queues are full before the bottleneck and empty after it.", "percentunit", fill),
            *(
                by_stage(f"Latency p{percent}", "Time spent on one item.", "s", quantile(percent / 100, "stage"))
                for percent in (50, 95, 99)
            ),
            by_stage("Starved", "Time spent waiting for input.", "percentunit", rate("stage_starved_seconds_total")),
            by_stage("Blocked", "Time spent waiting for room.", "percentunit", rate("stage_blocked_seconds_total")),
            graph("Errors, skips and drops", "Items lost each second.", "short", losses),
            by_stage("Items a second", "Clips, batches or values.", "short", rate("stage_items_total")),
            by_stage("Bytes a second", "Bytes that each gave out.", "Bps", rate("stage_bytes_total")),
            by_stage("Workers", 'With workers="auto" this follows the load.', "short", now("stage_workers")),
        ],
        "Consumer": [
            graph("Delivered a second", "What the consumer received.", "short", delivery),
            graph("Wait", "The share of its time that the consumer waits.", "percentunit", {"wait": waits}),
            end_to_end(),
        ],
    }
    return page("pipeline", "pipeline", ["running"], "pipeline", rows)


def alarming(built, *steps):
    return built.thresholds(colors("green", *steps)).color_mode(options.BigValueColorMode.BACKGROUND).span(6)


def live_dashboard():
    dropped, offered, delivered = (
        rate(f"source_{name}_total", PIPELINES) for name in ("drops", "offered_frames", "delivered_frames")
    )
    running = f"and on (instance, pipeline) {now('running', INSTANCES)} == 1"
    # A camera that is down keeps its last lag, which would hide that of the others.
    lag = (
        f"{now('source_lag_seconds', PIPELINES)} {running} and on (instance, source) {now('source_up', INSTANCES)} == 1"
    )
    up = now("source_up", INSTANCES)
    down = of_chosen_cameras(f"{up} == 0 {running} unless {now('source_ended', INSTANCES)} == 1")
    worst_share = f"max(sum without (source) ({dropped}) / (sum without (source) ({offered}) > 0))"
    # The camera's own line says more than the cause `camera_down`, and is there whatever else is wrong.
    cause = now("bottleneck_cause", f'{PIPELINES}, cause!="camera_down"')
    blamed = (
        f"({now('bottleneck', PIPELINES)} == 1) * on (job, instance, pipeline) group_left (next_step) ({cause} == 1)"
    )
    steps = {
        "{{instance}}: camera {{source}} is down. The log and status() say why.": down,
        "{{instance}} {{pipeline}}, at {{stage}}: {{next_step}}": f"{blamed} {running}",
    }
    firing = f'ALERTS{{{INSTANCES}, alertstate="firing", severity!="info", alertname=~"Streamflow.*"}}'
    again = f"increase({now('source_reconnections_total', INSTANCES)}[$__rate_interval])"
    latency = {"{{instance}} {{pipeline}}": quantile(0.95, "end_to_end", PIPELINES)}
    stage = "{{instance}} {{pipeline}} {{stage}}"
    losses = {
        f"{stage} {name}": f"{rate(f'stage_{metric}_total', PIPELINES)} > 0"
        for name, metric in {"skipped": "skips", "timed out": "timeouts", "unwritten": "unwritten_frames"}.items()
    }
    unsaved = {
        f"{{{{instance}}}} {{{{source}}}} {name}": of_chosen_cameras(f"{now(f'source_{metric}_total', INSTANCES)} > 0")
        for name, metric in {"event clips": "failed_saves", "recordings": "failed_recordings"}.items()
    }
    share_text = "Of the frames that fps= kept, those that were dropped because the pipeline was full."
    lag_text = "Time from a frame's capture to its delivery, or the age of the oldest that still waits."
    rows = {
        "At a glance": [
            delivered_fps(f"sum(max by (instance, source) ({delivered}))")
            .description("Frames that got through. A camera with several branches counts with its fastest.")
            .span(6),
            alarming(
                figure("Share dropped", f"{share_text} Of the worst pipeline.", "percentunit", worst_share),
                (0.05, "orange"),
                (0.25, "red"),
            ),
            alarming(figure("Lag", f"{lag_text} Of the worst camera.", "s", f"max({lag})"), (2, "orange"), (10, "red")),
            alarming(
                figure("Cameras down", "Not connected, nor ended.", "none", f"count({down}) or 0 * count({up})"),
                (1, "red"),
            ),
            lines(
                "Next step", "The process's live page has the settings to change.", steps, span=16, empty="nothing runs"
            ),
            lines(
                "Alerts",
                "Those that are firing. A process that has died shows only here.",
                {"{{instance}} {{pipeline}} {{source}} {{stage}} {{alertname}}": firing},
                span=8,
                empty="none",
            ),
        ],
        "Pipelines": [
            by_branch("Share dropped by camera", share_text, "percentunit", f"{dropped} / ({offered} > 0)"),
            by_branch("Lag by camera", lag_text, "s", lag),
            graph("End-to-end latency", "95% of items took less, from capture to the consumer.", "s", latency),
            by_branch("Delivered a second", "Frames that got through.", "short", delivered),
            by_branch("Dropped a second", "Frames lost to a slow stage or consumer.", "short", dropped),
            by_branch(
                "Frame age",
                "Of the last frame, when it was delivered.",
                "s",
                now("source_frame_age_seconds", PIPELINES),
            ),
        ],
        "Stages": [
            *(
                graph(
                    f"Latency p{percent}",
                    "Time spent on one item.",
                    "s",
                    {stage: quantile(percent / 100, "stage", PIPELINES)},
                    span=12,
                )
                for percent in (50, 99)
            ),
            graph(
                "Utilisation",
                "The share of its workers' time that it used.",
                "percentunit",
                {stage: utilisation(PIPELINES)},
                span=12,
            ),
            graph("Lost in stages", "Items skipped, and frames not written, each second.", "short", losses, span=12),
        ],
        "Cameras": [
            by_camera("Decoded a second", "Frames read.", "short", rate("source_frames_total", INSTANCES)),
            by_camera("Silence", "Time since its last frame.", "s", now("source_silence_seconds", INSTANCES)),
            by_camera("Connected", "1 while the camera is connected.", "none", up),
            by_camera("Reconnections", "New connections in the last seconds.", "short", again),
            by_camera(
                "Frozen for", "Time since its picture last changed.", "s", now("source_still_seconds", INSTANCES)
            ),
            graph("Not saved", "Files that could not be written, in all.", "short", unsaved),
        ],
    }
    return page("live", "live sources", ["info", 'kind="live"'], "pipeline", rows, several=True)


def benchmark_dashboard():
    seconds, frames = latest("measured_seconds_total"), latest("frames_total")
    cpu, wait = latest("cpu_seconds_total"), latest("wait_seconds_total")
    turns = f"streamflow_bench_running{{{WORKLOAD}}}"
    rows = {
        "Loaders": [
            by_loader("Frames a second", "Over all timed runs so far.", "short", f"{frames} / {seconds}"),
            by_loader("CPU time a frame", "Of all the loader's processes.", "s", f"{cpu} / {frames}"),
            by_loader(
                "Consumer waits", "Below 100% only with --step or --model.", "percentunit", f"{wait} / {seconds}"
            ),
            by_loader("Peak memory", "Of all the loader's processes.", "bytes", latest("memory_bytes")),
        ],
        "Progress": [
            graph("Running", "Loaders run in turns, one at a time.", "none", {"{{loader}}": turns}, span=12),
            figure(
                "Failed",
                "1 for a loader that crashed, hung or gave wrong frames.",
                "none",
                latest("failed"),
                span=12,
                legend="{{loader}}",
            )
            .height(8)
            .text_mode(options.BigValueTextMode.VALUE_AND_NAME)
            .thresholds(colors("green", (1, "red"))),
        ],
    }
    return page("benchmark", "benchmark", ["bench_frames_total"], "workload", rows, since="now-30m")


def render():
    """Return the text of each dashboard's file, by its name."""
    boards = {"pipeline": pipeline_dashboard(), "live": live_dashboard(), "benchmark": benchmark_dashboard()}
    return {
        f"{name}.json": json.dumps(board.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
        for name, board in boards.items()
    }


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
