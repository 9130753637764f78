// Draws /status. Outside text only ever becomes text nodes, and the page's policy forbids the rest.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const MAX_WATCHES = 200;
const MAX_LOOPS = 64;
/** Bars double from a microsecond to about a second. The last also holds everything longer. */
const BARS = 21;

const STATE_TONES = { dead: "bad", stalled: "bad", failing: "warn", missed: "warn", starting: "calm", running: "good", idle: "quiet" };
const FINDING_TONES = { starved: "bad", even: "good", unknown: "quiet" };
/** The flag that a loop gets when a measure of each aspect is bad. */
const ASPECT_FLAGS = { turns: "slow", load: "busy", lateness: "late" };
const EVENT_TONES = {
  still_stalled: "bad", miss: "warn", paused: "warn", restarting: "warn", undelivered: "warn", warning: "warn", recovered: "good",
};

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child));
  return node;
}

const cell = (className, ...children) => element("td", className, ...children);
const row = (...cells) => element("tr", "", ...cells);
const pill = (tone, text) => element("span", `pill ${tone}`, text);
const count = (number) => number.toLocaleString("en");
const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** Spells out characters that would be invisible, or would reorder the text around them. */
const visible = (text) =>
  text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function duration(ms) {
  const units = [[86400e3, "d"], [3600e3, "h"], [120e3, "m", 60e3], [1e3, "s"], [1, "ms"], [1e-3, "µs"]];
  const [least, unit, size = least] = units.find(([least]) => ms >= least) ?? [1, "s"];
  return `${Number((ms / size).toPrecision(3))}${unit}`;
}

/** Leaves a part alone while it is unchanged or selected, so that its text can be copied. */
function fill(id, ...children) {
  const [old, selection] = [byId(id), getSelection()];
  const fresh = old.cloneNode();
  fresh.append(...children);
  const isSelected = !selection.isCollapsed && old.tagName === "TBODY" && old.contains(selection.anchorNode);
  if (!isSelected && !fresh.isEqualNode(old)) old.replaceChildren(...fresh.childNodes);
}

function fillSection(id, rows, shown = rows.length > 0) {
  fill(id, ...rows);
  byId(id).closest("section").hidden = !shown;
}

function drawTop(status) {
  const { dead, failing, missed } = status.states;
  document.title = `${status.headline} · ${status.program}`;
  byId("headline").className = !status.live ? "bad" : dead + failing + missed > 0 ? "warn" : status.ready ? "good" : "calm";
  fill("headline", status.headline);
  fill("process", `${status.version} in ${visible(status.program)}, pid ${status.pid}`);
  fill("probes",
    status.live ? pill("good", "healthy") : pill("bad", "unhealthy"),
    status.ready ? pill("good", "ready") : pill("warn", "not ready"));
  fill("freshness", `Updated ${clock(status.time)}`);

  const { kind, title, text } = status.finding;
  byId("finding").className = FINDING_TONES[kind] ?? "warn";
  byId("finding").hidden = kind === "unknown";
  fill("finding", element("b", "", `${title}. `), visible(text));

  const { lateness, pauses, dropped_events, failed_actions } = status.scanner;
  fill("scanner", `Scanner lateness p99 ${duration(lateness.p99_us / 1000)} · process pauses ${count(pauses)}`
    + ` · dropped events ${count(dropped_events)} · failed actions ${count(failed_actions)}`);
}

function watchRow(watch) {
  const tone = STATE_TONES[watch.state] ?? "quiet";
  const bar = element("div", "");
  bar.style.width = `${Math.min(100, (100 * watch.silent_ms) / watch.limit_ms)}%`;
  const group = ![watch.name, "default"].includes(watch.group) && element("span", "muted", ` ${watch.group}`);
  return row(
    cell("name", visible(watch.name), group),
    cell("", pill(tone, watch.state)),
    cell("", element("div", `meter ${tone}`, bar)),
    cell("", duration(watch.silent_ms), element("span", "muted", ` / ${duration(watch.limit_ms)}`)),
    cell("number", count(watch.misses)),
    cell("number", count(watch.stalls)));
}

function drawWatches({ watches, states, matching }) {
  const present = Object.keys(STATE_TONES).filter((state) => states[state] > 0);
  fill("states", present.map((state) => `${count(states[state])} ${state}`).join(" · "));
  fill("watches", ...watches.map(watchRow));
  const excess = `The worst ${watches.length} of ${count(matching)}. Filter to find the others.`;
  fill("watches-note", matching === 0 ? "No watches to show." : matching > watches.length ? excess : "");
}

function histogramCell(histogram, flagged) {
  if (!histogram?.count) return cell("muted", histogram && "none");
  const counts = Array(BARS).fill(0);
  for (const [bound, samples] of histogram.buckets) counts[Math.min(BARS - 1, Math.log2(bound))] += samples;
  // Heights are logarithmic, so that one long turn among a million still shows.
  const tallest = Math.log1p(Math.max(...counts));
  const bars = counts.map((samples, index) => {
    const bar = element("div", "");
    bar.style.height = samples ? `${Math.max(10, (100 * Math.log1p(samples)) / tallest)}%` : "0";
    const edge = index === BARS - 1 ? `over ${duration(2 ** (index - 1) / 1000)}` : `up to ${duration(2 ** index / 1000)}`;
    bar.title = `${histogram.measure}: ${count(samples)} ${edge}`;
    return bar;
  });
  const figure = (name) => element("span", "", element("span", "muted", `${name} `), duration(histogram[`${name}_us`] / 1000));
  return cell("",
    element("div", `histogram ${flagged ? "warn" : "calm"}`, ...bars),
    element("div", "figures", figure("p50"), figure("max")));
}

function drawLoops({ loops, window_ms }) {
  const flags = (loop) => Object.values(ASPECT_FLAGS).filter((flag) => loop[flag]);
  const shown = loops.length > MAX_LOOPS
    ? [...loops].sort((a, b) => flags(b).length - flags(a).length).slice(0, MAX_LOOPS)
    : loops;
  // Loops of different kinds have different measures, and each measure gets a column.
  const measures = new Map(shown.flatMap((loop) => loop.histograms).map((each) => [each.measure, each]));
  const columns = Object.keys(ASPECT_FLAGS).flatMap((aspect) => [...measures.values()].filter((each) => each.aspect === aspect));
  const heading = ({ title, measure, help }) => Object.assign(element("th", "", title), { title: `${measure}: ${help}` });
  fill("measures", row(element("th", "", "Loop"), ...columns.map(heading)));
  fillSection("loops", shown.map((loop) => row(
    cell("name", `${visible(loop.name)} `, ...flags(loop).map((flag) => pill("warn", flag))),
    ...columns.map(({ measure, aspect }) =>
      histogramCell(loop.histograms.find((each) => each.measure === measure), loop[ASPECT_FLAGS[aspect]])))));
  fill("window", `${window_ms === null ? "since the start" : `last ${duration(window_ms)}`} · bars double from 1µs to 1s`);
  fill("loops-note", loops.length > shown.length ? `${shown.length} of ${loops.length}, those in trouble first.` : "");
}

const eventTone = (incident) => (incident.alarm ? "bad" : EVENT_TONES[incident.event] ?? "quiet");

/** Cuts each frame's path to its last two parts, and keeps the whole as a tooltip. */
const stackParts = (stack) => stack.split(/ at (?<=^ *\d+: .*)(\S+:\d+)$/m).map((part, index) =>
  index % 2 ? Object.assign(element("span", "place", ` ${part.split("/").slice(-2).join("/")}`), { title: part }) : part);

function incidentEntry(incident) {
  const { time, event, message, summary, last_beat, stack, output } = incident;
  return element("details", "",
    element("summary", "",
      element("span", "muted", clock(time)),
      pill(eventTone(incident), event.replace("_", " ")),
      element("span", "", visible(message.slice(event.length + 1).trim()))),
    summary && element("p", "", element("b", "", "Cause: "), visible(summary)),
    element("p", "muted", time, last_beat && ` · last beat at ${last_beat}`),
    stack && element("pre", "", ...stackParts(stack)),
    output && element("p", "muted", "Last output"),
    output && element("pre", "", output));
}

/** Entries are kept from one drawing to the next, so that an open one stays open. */
let entries;

function drawIncidents({ incidents, time }) {
  const [before, list, now] = [entries, byId("incidents"), Date.parse(time)];
  const span = Math.max(60e3, ...incidents.map((incident) => now - Date.parse(incident.time)));
  entries = new Map();
  const marks = incidents.map((incident) => {
    let key = incident.time + incident.message;
    while (entries.has(key)) key += "+";
    const entry = before?.get(key) ?? incidentEntry(incident);
    // Whoever opens the page has probably come about the latest alarm.
    if (!before) entry.open = incident === incidents.find((each) => each.alarm);
    entries.set(key, entry);
    const mark = element("div", eventTone(incident));
    mark.style.right = `${(100 * (now - Date.parse(incident.time))) / span}%`;
    mark.title = `${clock(incident.time)} ${incident.message}`;
    mark.onclick = () => {
      entry.open = true;
      entry.scrollIntoView({ block: "nearest" });
    };
    return mark;
  });
  before?.forEach((entry, key) => entries.has(key) || entry.remove());
  [...entries.values()].forEach((entry, index) => {
    if (list.children[index] !== entry) list.insertBefore(entry, list.children[index] ?? null);
  });
  byId("timeline").replaceChildren(...marks);
  fill("span", marks.length ? `last ${duration(span)}, newest first` : "");
  fill("incidents-note", marks.length ? "" : "Nothing has happened yet.");
}

function drawLocks({ locks }) {
  const totals = ["held", "waiting", "acquired", "lost"];
  fill("lock-totals", totals.map((key) => `${count(locks[key])} ${key}`).join(" · "));
  const rows = locks.sample.map((lock) => row(
    cell("name", visible(lock.name)),
    cell("muted number", lock.token !== null && `fence ${lock.token}`),
    cell("number", `${duration(lock.remaining_ms)} of lease left`)));
  fillSection("locks", rows, totals.some((key) => locks[key] > 0));
}

function drawPollersAndAlerts({ pollers, alerts }) {
  const tally = (of, ...keys) => cell("number", keys.map((key) => `${count(of[key])} ${key}`).join(" · "));
  fillSection("pollers", pollers.map((poller) => row(
    cell("name", visible(poller.name)),
    cell("", poller.standby
      ? pill("quiet", "standby")
      : pill(poller.breaker === "closed" ? "good" : "warn", `breaker ${poller.breaker.replace("_", " ")}`)),
    tally(poller, "successes", "errors", "panics", "restarts"))));
  fillSection("alerts", alerts.map((sink) => row(cell("name", sink.sink), tally(sink, "sent", "failed"))));
}

async function load() {
  const url = new URL("status", location.origin + location.pathname);
  url.search = new URLSearchParams({ limit: MAX_WATCHES, watch: byId("filter").value });
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

let timer;
let latest = 0;

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const status = await load().catch((error) => error);
  if (turn !== latest) return;
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);

  const [main, failed] = [document.querySelector("main"), status instanceof Error];
  main.classList.toggle("stale", failed);
  byId("offline").hidden = !failed;
  if (failed) {
    document.title = "No answer · heeler";
    byId("headline").className = "bad";
    fill("headline", "No answer from the process");
    fill("probes");
    fill("offline", `The last request failed (${status.message}). Anything below is out of date. Still trying.`);
    return;
  }
  main.hidden = false;
  for (const draw of [drawTop, drawWatches, drawLoops, drawIncidents, drawLocks, drawPollersAndAlerts]) draw(status);
}

byId("filter").addEventListener("input", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
