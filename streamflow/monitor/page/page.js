// Lays out what live.json says. Whatever comes from there is put in as text, never as HTML.

import { draw } from "./charts.js";

const KEPT_S = 300;
const SILENT_S = 5;
const QUEUE = 4; // its place among a stage's values
const KINDS = { loader: "loader", job: "job", live: "cameras", serve: "request service" };
const STATES = {
  live: ["ok", "Live"],
  stalled: ["bad", "Stalled"],
  silent: ["bad", "Not answering", "It is stalled, stopped or cut off from the network."],
  gone: ["bad", "Gone", "It has ended without a word, or was killed."],
  failed: ["bad", "Failed", "It has ended with an error. Its log has the traceback."],
  finished: ["idle", "Finished", "It has come to its end."],
  absent: ["idle", "No server", "Nothing serves metrics there yet."],
};

const $ = (selector, within = document) => within.querySelector(selector);
const clock = () => Date.now() / 1000;

let latest = { processes: [], notes: [] };
let answeredAt = clock();
let connection = "live"; // to the process that serves this page
let chosen = null; // the name of the process on show, once one is picked or is the slowest
let paused = false;
let lookBack = null; // while the user points at a moment: how far along the charts it is, from 0 to 1
let shown = null; // the last answer, or the one before a pause
let redraws = true; // false while only the figures need to change
const histories = new Map(); // by process: [time, values] pairs

// Figures

const number = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0, minimumFractionDigits: value && value < 10 ? 1 : 0 });
const or = (format) => (value) => (value == null ? "–" : format(value));
const count = or(number);
const percent = or((share) => `${Math.round(100 * share)}%`);
const time = or((s) => (s >= 1 ? `${number(s)} s` : s >= 1e-3 ? `${number(1e3 * s)} ms` : `${Math.round(1e6 * s)} µs`));
const ago = (s) => (s < 90 ? `${Math.round(s)} s` : s < 5400 ? `${Math.round(s / 60)} min` : `${number(s / 3600)} h`);

// A queue is read at an instant, where the other figures are of the last five seconds.
const smoothed = (line) =>
  line.map((value, at) => {
    const last = line.slice(Math.max(0, at - 4), at + 1).filter((each) => each != null);
    return value == null ? null : last.reduce((sum, each) => sum + each) / last.length;
  });

// Elements. They are kept from second to second, so that focus and selections stay.

function keep(parent, template, items, update, key = (item) => item.key ?? item.name) {
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  items.forEach((item, at) => {
    const element = old.get(key(item, at)) ?? $(`template#${template}`).content.firstElementChild.cloneNode(true);
    old.delete((element.key = key(item, at)));
    if (parent.children[at] !== element) parent.insertBefore(element, parent.children[at] ?? null);
    update(element, item);
  });
  for (const element of old.values()) element.remove();
}

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function fill(element, texts) {
  for (const [name, text] of Object.entries(texts)) write($(`[data-text="${name}"]`, element), text);
}

function showNotes(parent, notes) {
  const update = (element, { tone, headline, details }) => {
    element.dataset.tone = tone;
    fill(element, { headline, details: details.replaceAll("`", "") });
  };
  keep(parent, "note", notes, update, (_, at) => at);
}

// The parts of the page

function stateOf(process) {
  if (connection !== "live" && ["live", "silent"].includes(process.state)) return process.own ? connection : "silent";
  return process.state === "live" && process.pipelines.some((each) => each.stalled) ? "stalled" : process.state;
}

const title = (process) => (process.rank == null ? process.name : `Rank ${process.rank}`);
const notesOf = (process) => [
  ...(process.notes ?? []),
  ...process.pipelines.filter((each) => each.running).flatMap((each) => [each.verdict, ...each.notes]),
];
const worst = (notes) => ["bad", "warn", "ok"].map((tone) => notes.find((note) => note.tone === tone)).find(Boolean);

function showProcess(row, process, current) {
  const [tone, state, why] = STATES[stateOf(process)];
  const main = why ? null : process.pipelines.find((each) => each.running);
  row.classList.toggle("current", process === current);
  $(".pill", row).dataset.tone = tone;
  $(".why", row).dataset.tone = why ? tone : worst(notesOf(process))?.tone;
  Object.assign($("button", row), { title: process.name, ariaPressed: process === current });
  $("button", row).onclick = () => {
    chosen = process.name;
    render();
  };
  fill(row, {
    name: title(process),
    slowest: process.name === shown.slowest ? "slowest" : "",
    state,
    rate: main ? `${count(main.rate)} ${main.unit}/s` : "–",
    wait: percent(main?.kind === "loader" ? main.wait : null),
    why: process.problem || why || (worst(notesOf(process))?.headline ?? "No pipeline is running."),
  });
}

function showRace(section, race) {
  fill(section, { name: race.name, unit: `${race.unit}/s` });
  const best = Math.max(...race.loaders.map((loader) => loader.rate ?? 0));
  keep($("tbody", section), "loader", race.loaders, (row, loader) => {
    const { name, state, rate, wait, cores, memory_bytes } = loader;
    fill(row, { name, state, rate: count(rate), wait: percent(wait), cores: count(cores) });
    fill(row, { memory: `${Math.round(memory_bytes / 2 ** 20).toLocaleString("en")} MiB` });
    $(".pill", row).dataset.tone = loader.tone;
    $(".bar", row).style.width = `${(100 * rate) / best || 0}%`;
    $(".bar", row).classList.toggle("best", rate === best);
  });
}

function totalsOf(pipeline) {
  const { kind, unit, rate, wait, dropped, unanswered, p50_s, p99_s, delivered } = pipeline;
  const own = {
    live: { dropped: percent(dropped), "frame age": time(p50_s) },
    serve: { refused: percent(dropped), "timed out": percent(unanswered), median: time(p50_s), p99: time(p99_s) },
  }[kind] ?? { "consumer waits": percent(wait) };
  const totals = { [`${unit}/s`]: count(rate), ...own, [`${unit} in all`]: delivered.toLocaleString("en") };
  return Object.entries(totals).map(([name, value]) => ({ name, value }));
}

function showPipeline(section, pipeline, history, alive) {
  const { name, kind, running, elapsed_s, verdict } = pipeline;
  const times = history.map(([at]) => at);
  const end = times.at(-1) ?? 0;
  const span = [Math.min(times[0] ?? 0, end - 30), end];
  const moment = lookBack == null ? null : span[0] + lookBack * (end - span[0]);
  const plot = (part, element, columns, top) => {
    const lines = columns.map((column) => history.map(([, values]) => values[part.key]?.[column] ?? null));
    if (redraws) draw(element, times, columns[0] === QUEUE ? lines.map(smoothed) : lines, span, top);
  };
  const valuesOf = (part) => (moment == null ? part.values : (history.find(([at]) => at >= moment)?.[1][part.key] ?? []));

  section.classList.toggle("past", !running || !alive);
  section.dataset.tone = verdict.tone;
  const lasted = elapsed_s ? ` · ${running && alive ? "running for" : "ran for"} ${ago(elapsed_s)}` : "";
  fill(section, { name, about: KINDS[kind] + lasted });
  keep($(".totals", section), "total", pipeline.stages.length ? totalsOf(pipeline) : [], fill);
  const notes = verdict.tone === "ok" ? [...pipeline.notes, verdict] : [verdict, ...pipeline.notes];
  showNotes($(".notes", section), notes);
  write($(".span", section), moment == null ? `The charts show the last ${ago(end - span[0])}. Latency is the median.` : `${ago(end - moment)} earlier`);

  keep($(".stages", section), "stage", pipeline.stages, (card, stage) => {
    const [rate, p50, p99, busy, queue] = valuesOf(stage);
    const isConsumer = stage.capacity == null;
    card.classList.toggle("blamed", stage.blamed);
    card.classList.toggle("consumer", isConsumer);
    fill(card, {
      name: stage.name,
      mark: !stage.blamed ? "" : verdict.tone === "bad" ? verdict.cause.replace("camera_", "") : "bottleneck",
      runs_on: stage.runs_on,
      losses: stage.losses.join(", "),
      unit: `${stage.unit}/s`,
      rate: count(rate),
      latency: isConsumer ? "age" : "latency",
      p50: time(p50),
      p99: time(p99),
      busy: percent(busy),
      queue: queue == null ? "–" : `${queue} of ${stage.capacity}`,
    });
    const charts = card.querySelectorAll(".chart");
    [[[0]], [[1, 2]], [[3], 1], [[QUEUE], stage.capacity]].forEach((chart, at) => plot(stage, charts[at], ...chart));
  });

  $(".cameras", section).hidden = !pipeline.cameras.length;
  keep($(".cameras tbody", section), "camera", pipeline.cameras, (row, camera) => {
    const { name, state, why, delivered, dropped, lag_s } = camera;
    row.dataset.tone = $(".pill", row).dataset.tone = camera.tone;
    fill(row, { name, state, why, delivered: count(delivered), dropped: percent(dropped), lag: time(lag_s) });
    fill(row, { rate: count(valuesOf(camera)[0]) });
    plot(camera, $(".chart", row), [0]);
  });
}

function render({ charts = true } = {}) {
  if (!paused || !shown) shown = { ...latest, histories: new Map(histories) };
  redraws = charts;
  const { processes } = shown;
  const named = (name) => processes.find((process) => process.name === name);
  const current = named((chosen ??= shown.slowest)) ?? processes.find((each) => each.own || each.pipelines.length) ?? processes[0];
  const state = connection === "live" || current?.own ? current && stateOf(current) : connection;
  const [tone, label, why] = STATES[state] ?? ["idle", "Connecting"];

  const notes = [...shown.notes, ...(current?.notes ?? [])];
  if (why) {
    const subject = connection !== "live" && !current?.own ? "This page's server" : title(current);
    const last = state === "absent" ? "" : ` These figures are ${ago(clock() - answeredAt + (current?.age_s ?? 0))} old.`;
    notes.unshift({ tone, headline: `${subject}: ${label.toLowerCase()}.`, details: (current?.problem || why) + last });
  } else if (current?.problem) {
    notes.unshift({ tone: "bad", headline: title(current), details: current.problem });
  } else if (current && !current.pipelines.length && !current.races?.length) {
    notes.push({ tone: "idle", headline: "No pipeline has run yet.", details: "It will show here when it starts." });
  }
  showNotes($("#notes"), notes);
  write($("#where"), current ? [...new Set([title(current), current.name])].join(" · ") : "");
  write($("#state"), label);
  $("#state").dataset.tone = tone;
  document.title = why || state === "stalled" ? `${label} · streamflow` : "streamflow";

  $("#processes").hidden = processes.length < 2;
  keep($("#processes tbody"), "process", processes, (row, process) => showProcess(row, process, current));
  keep($("#races"), "race", current?.races ?? [], showRace);
  const history = shown.histories.get(current?.name) ?? [];
  const pipelines = current?.pipelines ?? [];
  keep($("#pipelines"), "pipeline", pipelines, (section, pipeline) => showPipeline(section, pipeline, history, !why));
}

// Pointing at a moment, with the mouse, a finger or the arrow keys

function pointAt(share) {
  lookBack = share == null ? null : Math.min(1, Math.max(0, share));
  $("main").classList.toggle("pointing", lookBack != null);
  $("main").style.setProperty("--moment", `${100 * lookBack}%`);
  render({ charts: false });
}

$("main").addEventListener("pointermove", ({ target, clientX }) => {
  const box = target.closest(".chart")?.getBoundingClientRect();
  if (box || lookBack != null) pointAt(box && (clientX - box.left) / box.width);
});
for (const leaving of ["pointerleave", "focusout"]) $("main").addEventListener(leaving, () => pointAt(null));
$("main").addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -0.05, ArrowRight: 0.05, Escape: 1 }[event.key];
  if (!step || !event.target.matches(".stages")) return;
  event.preventDefault();
  const share = (lookBack ?? 1) + step;
  pointAt(share > 0.999 ? null : share);
});
$("#pause").addEventListener("click", ({ target }) => {
  target.ariaPressed = paused = !paused;
  render();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => render());

// The server holds each request until it has the next second's figures, or its process ends.

function take(answer) {
  answeredAt = clock();
  if (answer.whole) histories.clear();
  for (const { name, points } of answer.processes) {
    const history = [...(histories.get(name) ?? [])];
    for (const [age_s, values] of points) {
      const [at, last] = [answeredAt - age_s, history.at(-1)?.[0] ?? -Infinity];
      if (at - last > SILENT_S && history.length) history.push([last + 1, {}]); // a gap, and not a line across it
      if (at > last) history.push([at, values]);
    }
    histories.set(name, history.filter(([at]) => at > history.at(-1)[0] - KEPT_S));
  }
  latest = answer;
}

async function follow() {
  for (;;) {
    const request = `live.json?cursor=${latest.cursor ?? ""}`;
    const before = latest.cursor;
    try {
      take(await (await fetch(request, { signal: AbortSignal.timeout(1000 * SILENT_S) })).json());
      connection = "live";
    } catch (error) {
      connection = error.name === "TimeoutError" ? "silent" : "gone";
    }
    render({ charts: !document.hidden });
    if (latest.cursor === before) await new Promise((resume) => setTimeout(resume, 1000));
  }
}

follow();
