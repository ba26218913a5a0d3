// Draws one scope of the graph at a time, and moves between scopes.
//
// A scope is the whole model or one folded module. Alike scopes share a drawing, whose nodes give
// ops by their places in the scope.

const shown = { scope: 0, everyOp: false, op: null, nodes: [] };
const homeOf = []; // for each op, the innermost scope that holds it
const CORNER = 7;

plan.scopes.forEach((scope, number) => {
  for (const op of scope.ops) homeOf[op] = number;
  for (const copies of scope.folders) {
    for (const copy of copies) Object.assign(plan.scopes[copy], { parent: number, copies });
  }
});

function roundedPath(points) {
  const toward = ([x, y], [toX, toY]) => {
    const share = Math.min(0.5, CORNER / (Math.hypot(toX - x, toY - y) || 1));
    return `${x + (toX - x) * share} ${y + (toY - y) * share}`;
  };
  const bends = points
    .slice(1, -1)
    .map((at, index) => `L${toward(at, points[index])}Q${at.join(" ")} ${toward(at, points[index + 2])}`);
  return `M${points[0].join(" ")}${bends.join("")}L${points.at(-1).join(" ")}`;
}

function drawArrow({ points, kind, source, target }, nodes) {
  const [[fromX, fromY], [x, y]] = points.slice(-2);
  const turn = (Math.atan2(y - fromY, x - fromX) * 180) / Math.PI;
  const tip = { class: "tip", d: "M0 0l-7-4v8z", transform: `translate(${x} ${y}) rotate(${turn})` };
  return svg(
    "g",
    { class: `arrow ${kind}`, "data-ends": `${source} ${target}` },
    svg("path", { class: "line", d: roundedPath(points) }),
    nodes[target].type !== "calls" && svg("path", tip),
  );
}

const row = (...children) => h("span", { class: "row" }, children);
const title = (text) => h("span", { class: "title" }, h("bdi", { dir: "ltr" }, text));
const stripes = (splits) =>
  h("span", { class: "stripes" }, splits.map((word) => h("i", { class: `split-${plan.families[word]}` })));

function marks(node, ops) {
  const lacksRule = ops.some((op) => plan.withoutRule.includes(op));
  return [
    ops.some((op) => Object.hasOwn(plan.resplit, op)) &&
      h("span", { class: "mark", title: `${plan.otherName} splits or places this in another way` }, "≠"),
    h("span", { class: "marks" }, markTags(node.marks), lacksRule && h("span", { class: "mark alert" }, "no rule")),
  ];
}

/** For each type of node: the ops that it stands for, what a click does, and its content. */
const NODE_TYPES = {
  box(node, scope) {
    const [op, ops] = [scope.ops[node.target], node.ops.map((place) => scope.ops[place])];
    const content = [
      stripes(node.splits),
      row(title(node.title), h("span", { class: "time" }, node.time)),
      row(h("span", { class: "note" }, node.note), chips(node.splits)),
      node.calls.map(([kind, size]) => h("span", { class: "inside" }, h("b", {}, kind), ` ${size} inside`)),
      marks(node, ops),
    ];
    const style = node.is_source ? "source" : "";
    return { ops, op, content, style, tip: plan.ops[op].name, act: () => choose(op) };
  },
  folder(node, scope) {
    const copies = scope.folders[node.target];
    const content = [
      stripes(node.splits),
      row(title(node.title), node.copies > 1 && h("span", { class: "copies" }, `×${node.copies}`)),
      row(h("span", { class: "note" }, node.note)),
      row(chips(node.splits), h("span", { class: "time" }, `\u00a0${node.time}`), h("span", { class: "opener" }, "Open ›")),
      marks(node, copies.flatMap((copy) => plan.scopes[copy].ops)),
    ];
    const style = node.copies > 1 ? "repeated" : "";
    return { ops: [], copies, content, style, tip: node.title, act: () => enter(copies[0]) };
  },
  calls(node, scope) {
    const times = node.copies > 1 ? ` ×${node.copies}` : "";
    const content = node.calls.map(([kind, size, where, again]) =>
      h("span", { class: `call ${kind}` }, h("b", {}, kind), ` ${size} · ${where}${times}`, again && h("b", { class: "again" }, ` ${again}`)),
    );
    const style = ["send", "all-to-all"].find((name) => node.calls.some(([kind]) => kind === name)) ?? "";
    return { ops: [], content, style, act: () => choose(scope.ops[node.target]) };
  },
  port(node, scope, view) {
    const op = view.ports[node.target];
    const text = node.title || relativeTo(scope.path, moduleOf(op) || plan.ops[op].name);
    const content = row(node.note, title(text), node.copies > 1 && `+${node.copies - 1}`);
    return { ops: [], content, style: "", tip: plan.ops[op].name, act: () => select(op) };
  },
};

function drawTrail() {
  const trail = [];
  for (let number = shown.scope; number !== undefined; number = plan.scopes[number].parent) {
    trail.unshift(number);
  }
  const crumb = (number) => {
    const { path, copies = [] } = plan.scopes[number];
    const isLast = number === shown.scope;
    if (isLast && copies.length > 1) {
      const options = copies.map((copy, at) =>
        h("option", { value: copy, selected: copy === number && "" }, `${plan.scopes[copy].path} (${at + 1} of ${copies.length})`),
      );
      const onchange = (event) => switchCopy(Number(event.target.value));
      return h("select", { "aria-label": "Which of the alike blocks", onchange }, options);
    }
    const text = path || "whole model";
    return isLast ? h("b", {}, text) : h("button", { class: "link", onclick: () => enter(number) }, text);
  };
  replaceContent($("trail"), trail.map((number, depth) => [depth > 0 && "›", crumb(number)]));
}

/** The x around which the blocks lie, or else the ops. */
function spineOf(nodes) {
  const folders = nodes.filter((node) => node.type === "folder");
  const middles = (folders.length ? folders : nodes).map(({ box: [left, , width] }) => left + width / 2);
  return middles.sort((a, b) => a - b)[middles.length >> 1];
}

function drawScope(number) {
  const scope = plan.scopes[(shown.scope = number)];
  const view = scope.views[Number(shown.everyOp)] ?? scope.views[0];
  const { size, nodes, arrows } = plan.drawings[view.drawing];
  shown.nodes = nodes.map((node) => {
    const made = NODE_TYPES[node.type](node, scope, view);
    const [left, top, width, height] = node.box;
    const style = `left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px`;
    const attributes = { class: `node ${node.type} ${made.style}`, style, title: made.tip };
    return { ...made, top, left, element: h("button", { ...attributes, onclick: made.act }, made.content) };
  });
  // The keyboard meets the nodes from top to bottom.
  const inOrder = shown.nodes.toSorted((a, b) => a.top - b.top || a.left - b.left);
  const lines = arrows.map((arrow) => drawArrow(arrow, nodes));
  replaceContent(
    $("canvas"),
    svg("svg", { class: "arrows", width: size[0], height: size[1], "aria-hidden": "true" }, lines),
    inOrder.map((node) => node.element),
  );
  $("every-op").hidden = scope.views.length < 2;
  drawTrail();
  frameDrawing(size, spineOf(nodes));
  markSelection();
  markMatches();
}

function markSelection() {
  const index = shown.nodes.findIndex((node) => node.ops.includes(shown.op));
  shown.nodes.forEach((node, at) => node.element.setAttribute("aria-current", at === index));
  for (const arrow of $("canvas").querySelectorAll(".arrow")) {
    arrow.classList.toggle("near", arrow.dataset.ends.split(" ").includes(String(index)));
  }
  return shown.nodes[index];
}

/** Shows an op in the inspector, and leaves the graph where it is. */
function inspectOnly(op) {
  shown.op = op;
  inspect(op, markSelection()?.ops ?? [op]);
}

/** Shows the op that the reader asked for. The address names it, so a reload or a link finds it. */
function choose(op) {
  inspectOnly(op);
  if (HAS_ADDRESS) history.replaceState(null, "", fragmentOf(op));
  if ($("inspector").offsetTop > $("viewport").offsetTop) {
    $("inspector").parentElement.scrollIntoView(); // on a narrow screen, it lies under the graph
    $("inspector").querySelector(".chips").scrollIntoView({ block: "nearest" });
  }
}

/** Opens the scope that holds an op, and selects it there. */
function select(op) {
  const hadFocus = $("viewport").contains(document.activeElement);
  if (homeOf[op] !== shown.scope) drawScope(homeOf[op]);
  choose(op);
  const { element } = markSelection();
  panTo(element);
  if (hadFocus) element.focus({ preventScroll: true });
}

/** Opens a scope with its costliest op in the inspector. Going up, focus returns to the folder. */
function enter(number) {
  const left = shown.scope;
  drawScope(number);
  choose(plan.scopes[number].costliest);
  const folder = shown.nodes.find((node) => node.copies?.includes(left));
  (folder?.element ?? $("viewport")).focus({ preventScroll: true });
  if (folder) panTo(folder.element);
}

function switchCopy(number) {
  const place = plan.scopes[shown.scope].ops.indexOf(shown.op);
  const { scale } = camera;
  const { scrollLeft, scrollTop } = $("viewport");
  drawScope(number);
  setScale(scale);
  $("viewport").scrollTo(scrollLeft, scrollTop);
  choose(plan.scopes[number].ops[place] ?? plan.scopes[number].costliest);
  $("trail").querySelector("select").focus({ preventScroll: true });
}

function startGraph() {
  $("every-op").addEventListener("click", (event) => {
    event.target.setAttribute("aria-pressed", (shown.everyOp = !shown.everyOp));
    drawScope(shown.scope);
    if (homeOf[shown.op] === shown.scope) select(shown.op);
  });
  const goUp = () => shown.scope > 0 && enter(plan.scopes[shown.scope].parent);
  const toInspector = () => $("inspector").focus();
  onKeys($("viewport"), { Escape: goUp, Backspace: goUp, i: toInspector });
  onKeys($("inspector"), { Escape: () => (markSelection()?.element ?? $("viewport")).focus() });
  startViewport();
  drawScope(0);
  inspectOnly(plan.scopes[0].costliest);
}
