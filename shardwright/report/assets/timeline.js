// One step: a lane for compute, one for exposed communication, one for overlapped
// collectives, and memory by kind. Times are microseconds.

const [COLUMN_PIXELS, LEAST_OUTLINED_PIXELS, LEAST_LABELLED_PIXELS] = [2, 12, 72];
const MOST_MAGNIFICATION = 1e5;
let events, overlapped, stepEnd, fullest; // of the stage that is shown
const period = { start: 0, length: Infinity, cursor: null };

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const shareAt = (time) => clamp((time - period.start) / period.length, 0, 1);

function showStage(stage) {
  const timeline = plan.timelines[stage];
  events = timeline.events.map(([start, time, kind, op, memory]) => {
    const [phase, part, isCollective, bytes, axes, purpose, runs, isRepeat] = timeline.kinds[kind];
    const held = timeline.memories[memory];
    return { start, time, end: start + time, op, held, phase, part, isCollective, bytes, axes, purpose, runs, isRepeat };
  });
  overlapped = timeline.overlapped.map(([index, start, time]) => {
    events[index].fullTime = time;
    return { ...events[index], index, start, end: start + time };
  });
  stepEnd = events.reduce((latest, event) => Math.max(latest, event.end), 0) || 1;
  fullest = events.reduce((most, event) => (sum(event.held) > sum(most.held) ? event : most), events[0]);
  for (const text of document.querySelectorAll("[data-of-stage]")) text.hidden = Number(text.dataset.ofStage) !== stage;
  if ($("time-stage")) $("time-stage").value = stage;
  period.cursor = null;
  showPeriod(period.start, period.length);
}

/** Most events are thinner than a pixel, so a column's height is the share of it that they fill. */
function drawLane(lane, visible) {
  const count = Math.ceil(lane.clientWidth / COLUMN_PIXELS) || 1;
  const filled = new Map();
  for (const { part, start, end } of visible.filter((event) => event.part !== "bubble")) {
    if (!filled.has(part)) filled.set(part, new Float64Array(count));
    const [left, right] = [count * shareAt(start), count * shareAt(end)];
    for (let column = Math.floor(left); column < right; column++) {
      filled.get(part)[column] += Math.min(right, column + 1) - Math.max(left, column);
    }
  }
  const below = new Float64Array(count);
  const areas = [...filled].map(([part, shares]) => {
    const steps = range(count).map((at) => `V${(1 - (below[at] += shares[at])).toFixed(3)}h1`);
    return svg("path", { class: `part-${part}`, d: `M0 1${steps.join("")}V1z` });
  });
  const labels = visible.flatMap((event) => {
    const [left, right] = [shareAt(event.start), shareAt(event.end)];
    const pixels = (right - left) * lane.clientWidth;
    if (pixels < LEAST_OUTLINED_PIXELS) return [];
    const name = event.isCollective || event.op < 0 ? event.part : plan.ops[event.op].name;
    const style = `left: ${100 * left}%; width: ${100 * (right - left)}%`;
    const text = pixels > LEAST_LABELLED_PIXELS && h("b", {}, h("bdi", { dir: "ltr" }, name));
    return h("span", { style, class: event.part === "bubble" && "idle" }, text);
  });
  const picture = { viewBox: `0 0 ${count} 1`, preserveAspectRatio: "none" };
  replaceContent(lane, svg("svg", picture, areas.reverse()), labels);
}

/**
 * A column shows its fullest event, so that a brief peak is never lost. The top is the peak.
 * The kinds are stacked: each is drawn with all that lie under it, the topmost first.
 */
function drawMemory(visible) {
  const count = Math.ceil($("tracks").clientWidth / COLUMN_PIXELS) || 1;
  const columns = range(count).map(() => []);
  for (const { held, start, end } of visible) {
    const first = Math.min(Math.floor(count * shareAt(start)), count - 1);
    for (let column = first; column === first || column < count * shareAt(end); column++) {
      if (sum(held) > sum(columns[column])) columns[column] = held;
    }
  }
  const peak = sum(fullest?.held ?? []) || 1;
  const areas = range(fullest?.held.length ?? 0).map((kind) => {
    const steps = columns.map((held) => `V${(1 - sum(held.slice(0, kind + 1)) / peak).toFixed(4)}h1`);
    return svg("path", { class: `memory-${kind}`, d: `M0 1${steps.join("")}V1z` });
  });
  $("lane-memory").setAttribute("viewBox", `0 -0.05 ${count} 1.05`);
  replaceContent($("lane-memory"), areas.reverse());
  $("peak").hidden = !visible.includes(fullest);
  if (fullest) $("peak").style.left = `${50 * (shareAt(fullest.start) + shareAt(fullest.end))}%`;
}

function drawScales(visible) {
  const width = $("tracks").clientWidth;
  const phases = [...new Set(visible.map((event) => event.phase))].map((phase) => {
    const start = shareAt(visible.find((event) => event.phase === phase).start);
    const share = shareAt(visible.findLast((event) => event.phase === phase).end) - start;
    const style = `left: ${100 * start}%; width: ${100 * share}%`;
    return h("span", { style, title: phase }, share * width > 6.5 * phase.length && phase);
  });
  replaceContent($("phases"), phases);
  replaceContent($("ticks"), timeTicks(period.start, period.length, width));
}

function timeTicks(start, length, width) {
  const share = (time) => (time - start) / length;
  const least = (length * 96) / Math.max(width, 96);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= least);
  const [unit, scale] = start + length >= 1e4 || step >= 1e3 ? ["ms", 1e3] : ["us", 1];
  const digits = clamp(-Math.floor(Math.log10(step / scale) + 1e-9), 0, 9);
  const ticks = [];
  for (let at = Math.ceil(start / step); share(at * step) * width < width - 64; at++) {
    const text = `${((at * step) / scale).toFixed(digits)} ${unit}`;
    ticks.push(h("span", { style: `left: ${100 * share(at * step)}%` }, text));
  }
  return ticks;
}

function drawCursor() {
  const event = events[period.cursor];
  $("cursor").hidden = !event;
  if (!event) {
    const hint = "Point at an event, or use the arrow keys. A click selects its op.";
    return replaceContent($("readout"), h("span", { class: "muted" }, hint));
  }
  $("cursor").style.left = `${100 * shareAt(event.start)}%`;
  $("cursor").style.width = `${100 * (shareAt(event.end) - shareAt(event.start))}%`;
  const what = event.isCollective ? `${event.part} of ${formatBytes(event.bytes)} on ${event.axes}` : event.part;
  const again = event.isRepeat && event.part !== "recompute" ? ", again for backward" : "";
  const runs = event.runs > 1 ? ` in ${event.runs} runs` : "";
  const exposed = event.fullTime ? ` exposed of ${formatMicroseconds(event.fullTime)}` : "";
  replaceContent(
    $("readout"),
    h("b", {}, `${what}${again}, ${formatMicroseconds(event.time)}${exposed}${runs}`),
    event.op < 0 ? h("span", {}, event.purpose) : opLink(event.op),
    h("span", { class: "muted" }, `at ${formatMicroseconds(event.start)}, holding up to ${formatBytes(sum(event.held))}`),
  );
}

function showPeriod(start, length) {
  period.length = clamp(length, stepEnd / MOST_MAGNIFICATION, stepEnd);
  period.start = clamp(start, 0, stepEnd - period.length);
  const isVisible = (e) => e.end > period.start && e.start < period.start + period.length;
  const visible = events.filter(isVisible);
  if ($("lane-overlapped")) drawLane($("lane-overlapped"), overlapped.filter(isVisible));
  drawLane($("lane-compute"), visible.filter((event) => !event.isCollective));
  drawLane($("lane-communication"), visible.filter((event) => event.isCollective));
  drawMemory(visible);
  drawScales(visible);
  drawCursor();
}

function magnify(factor, time = events[period.cursor]?.start ?? period.start + period.length / 2) {
  const length = clamp(period.length / factor, stepEnd / MOST_MAGNIFICATION, stepEnd);
  showPeriod(time - shareAt(time) * length, length);
}

function timeUnder(pointer) {
  const frame = $("tracks").getBoundingClientRect();
  return period.start + (period.length * (pointer.clientX - frame.left)) / frame.width;
}

/** Over one of the lanes, only its own events count, since most are thinner than a pixel. */
function pointAt(pointer) {
  const [time, lane] = [timeUnder(pointer), pointer.target.closest(".lane")?.id];
  let nearest = Infinity;
  (lane === "lane-overlapped" ? overlapped : events).forEach(({ start, end, isCollective, index }, at) => {
    if (lane === (isCollective ? "lane-compute" : "lane-communication")) return;
    const distance = Math.max(start - time, time - end, 0);
    if (distance < nearest) [nearest, period.cursor] = [distance, index ?? at];
  });
  drawCursor();
}

function moveCursor(index) {
  const event = events[(period.cursor = clamp(index, 0, events.length - 1))];
  const isOutside = event && shareAt(event.start) === shareAt(event.end);
  showPeriod(isOutside ? event.start - period.length / 2 : period.start, period.length);
}

function startTimeline() {
  showStage(plan.slowest);
  const tracks = $("tracks");
  const [zoomIn, zoomOut, fit] = [() => magnify(2), () => magnify(0.5), () => showPeriod(0, stepEnd)];
  const open = () => events[period.cursor]?.op >= 0 && goTo(events[period.cursor].op);
  const stepBy = (count) => () => moveCursor(period.cursor === null ? 0 : period.cursor + count);
  $("time-in").addEventListener("click", zoomIn);
  $("time-out").addEventListener("click", zoomOut);
  $("time-fit").addEventListener("click", fit);
  onDrag(tracks, (dx) => showPeriod(period.start - (dx * period.length) / tracks.clientWidth, period.length));
  onZoomWheel(tracks, (factor, pointer) => magnify(factor, timeUnder(pointer)));
  tracks.addEventListener("pointermove", pointAt);
  tracks.addEventListener("click", (pointer) => {
    pointAt(pointer);
    if (pointer.pointerType !== "touch") open(); // a finger can't hover, so its tap only reads
  });
  onKeys(tracks, {
    ArrowRight: stepBy(1),
    ArrowLeft: stepBy(-1),
    PageDown: stepBy(Math.ceil(events.length / 20)),
    PageUp: stepBy(-Math.ceil(events.length / 20)),
    Enter: open,
    "+": zoomIn,
    "=": zoomIn,
    "-": zoomOut,
    0: fit,
  });
  $("time-stage")?.addEventListener("change", (event) => showStage(Number(event.target.value)));
  new ResizeObserver(() => showPeriod(period.start, period.length)).observe(tracks);
}
