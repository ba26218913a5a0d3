// The plan's data, and helpers for all the scripts. Text goes into the page only as text nodes.

const $ = (id) => document.getElementById(id);
const plan = JSON.parse($("data").textContent);
const devices = product(plan.mesh); // of one stage
const HAS_ADDRESS = location.protocol !== "about:"; // a notebook's frame has none

function product(numbers) {
  return numbers.reduce((a, b) => a * b, 1);
}

function range(count) {
  return Array.from({ length: count }, (_, index) => index);
}

function clamp(value, least, most) {
  return Math.max(least, Math.min(most, value));
}

/** Attributes named `on…` are listeners. Children that are null or false are left out. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function replaceContent(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

function chips(splits) {
  return splits.map((word, axis) =>
    h("span", { class: `chip split-${plan.families[word]}`, title: `axis ${axis}` }, word),
  );
}

function markTags(words) {
  return words.map((word) => h("span", { class: "mark" }, word));
}

/** A long path breaks after its dots. */
function breakable(path) {
  return path.split(/(?<=[.:])/).map((part) => [part, h("wbr")]);
}

function opLink(op, text = plan.ops[op].name) {
  return h("button", { class: "link", "data-op": op }, breakable(text));
}

function fragmentOf(op) {
  return `#${new URLSearchParams({ op: plan.ops[op].name })}`;
}

function moduleOf(op) {
  const name = plan.ops[op].name;
  return name.slice(0, name.lastIndexOf(":"));
}

/** A path less the modules that it shares with another. A block's number keeps its list's name. */
function relativeTo(module, name) {
  const parts = module.split(".");
  for (let depth = parts.length; depth > 0; depth--) {
    const prefix = parts.slice(0, depth).join(".");
    const rest = name.slice(prefix.length + 1);
    const isInside = name.startsWith(`${prefix}.`) || name.startsWith(`${prefix}:`);
    if (isInside && !/^\d/.test(rest)) return rest;
  }
  return name.replace(/^:/, "");
}

/** Three significant digits, as costmodel/units.py writes them. */
function inUnits(amount, units, step) {
  let unit = 0;
  for (; amount >= 999.5 && unit < units.length - 1; unit++) amount /= step;
  const isPlain = amount >= 999.5 || amount === 0 || units[unit] === "B";
  return `${isPlain ? Math.round(amount) : amount.toPrecision(3)} ${units[unit]}`;
}

const formatMicroseconds = (time) => inUnits(time * 1000, ["ns", "us", "ms", "s"], 1000);
const formatBytes = (size) => inUnits(size, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"], 1024);

/** Ranks fill each stage's mesh in row-major order. */
function coordinatesOf(rank) {
  return plan.mesh.map((size, axis) => Math.floor(rank / product(plan.mesh.slice(axis + 1))) % size);
}

/** Calls `move` with each step of a drag. The click that ends a drag is swallowed. */
function onDrag(element, move, accepts = () => true) {
  let last = null;
  let dragged = false;
  element.addEventListener("pointerdown", (event) => {
    last = event.button === 0 && accepts(event) ? event : null;
    dragged = false;
  });
  element.addEventListener("pointermove", (event) => {
    if (!last || !event.buttons) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (!dragged && Math.hypot(dx, dy) < 4) return;
    dragged = true;
    element.setPointerCapture(event.pointerId);
    last = event;
    move(dx, dy);
  });
  element.addEventListener("pointerup", () => setTimeout(() => (dragged = false)));
  element.addEventListener("click", (event) => dragged && event.stopImmediatePropagation(), true);
}

/** Control or a pinch turns the wheel into a zoom. The plain wheel keeps scrolling. */
function onZoomWheel(element, zoom) {
  const listener = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(-clamp(event.deltaY, -30, 30) / 100), event);
  };
  element.addEventListener("wheel", listener, { passive: false });
}

/** Runs the action that a plain key names. */
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (Object.hasOwn(actions, event.key) && !(event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      actions[event.key](event);
    }
  });
}
