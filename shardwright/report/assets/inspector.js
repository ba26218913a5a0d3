// The panel for the selected op: its source line, its runner-up strategies and its tensors.

const inspected = { device: 0, pinsTwins: true, listsMembers: false };
const NOTICE_MS = 4000;
let noticeTimer;

function notify(text, lasts = false) {
  $("notice").textContent = text;
  clearTimeout(noticeTimer);
  if (!lasts) noticeTimer = setTimeout(() => ($("notice").textContent = ""), NOTICE_MS);
}

/** A notebook's frame or a page on plain HTTP has no clipboard API, but may have the old command. */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    notify(text, true);
    getSelection().selectAllChildren($("notice"));
    if (!document.execCommand("copy")) return; // it stays selected, for the reader to copy
  }
  notify(`Copied ${text}`);
}

/** The globs come ready for use between single quotes. */
function pinFor(op, offer) {
  const { name, glob, leader } = plan.ops[op];
  const globs = (inspected.pinsTwins && plan.twins[leader]?.globs) || [glob ?? name];
  return globs.map((pattern) => `--pin '${pattern}=${offer.pin}'`).join(" ") + plan.afterPins;
}

function strategyRow(op, offer, isChosen, longest) {
  const kinds = offer.collectives ? ` ${offer.collectives}` : " of copies";
  const resharding = offer.reshards_s ? ` + ${offer.reshards}${kinds}` : "";
  const memory = offer.memory_change !== "same" && h("span", { class: "number" }, `memory ${offer.memory_change}`);
  const meter = (time, part) => h("i", { class: part, style: `width: ${(100 * time) / longest}%` });
  const label = `Copy pin for ${offer.splits.join(" by ")}, ${offer.strategy}`;
  return h(
    "li",
    { class: isChosen ? "offer chosen" : "offer" },
    h("div", { class: "chips" }, chips(offer.splits), h("code", {}, offer.strategy)),
    h("span", { class: "number change" }, isChosen ? "chosen" : offer.time_change),
    h("span", { class: "detail" }, h("span", {}, `${offer.own} op${resharding}`), memory),
    offer.pin
      ? h("button", { "aria-label": label, onclick: () => copy(pinFor(op, offer)) }, "Copy pin")
      : h("span", { class: "refusal" }, `No pin: ${offer.refusal}`),
    h(
      "div",
      { class: "meter", "aria-hidden": "true" },
      meter(offer.own_s, "part-forward"),
      meter(offer.reshards_s, "part-all-gather"),
    ),
  );
}

function strategiesPart(op, { strategies }) {
  if (!strategies.length) return null;
  const twins = plan.twins[plan.ops[op].leader];
  const times = strategies.map((offer) => offer.own_s + offer.reshards_s);
  const onchange = (event) => (inspected.pinsTwins = event.target.checked);
  const checkbox = h("input", { type: "checkbox", checked: inspected.pinsTwins && "", onchange });
  return [
    h(
      "h4",
      {},
      "Runner-up strategies",
      h("span", { class: "tag" }, "predicted"),
      twins && h("label", {}, checkbox, `Pin all ${twins.count}`),
    ),
    h("ul", {}, strategies.map((offer, at) => strategyRow(op, offer, !at, Math.max(...times) || 1))),
    h(
      "p",
      { class: "muted small" },
      strategies.length > 1
        ? "Each is priced for this one op in a whole step, overlapped collectives included, with all others left as planned. A pin lets the search move them too."
        : "On this mesh, there is no other way to slice this op.",
      times.some((time) => time < times[0] * (1 - 1e-6)) &&
        " A faster one lost to the memory limit, the mode, a pin, or the rule that repeated blocks are split alike.",
    ),
  ];
}

/** `role` is "stored" for a weight, "in" or "out". `first` is the stage's first device. */
function tensorPart(tensor, role, title, first, choose) {
  const reshards = tensor.reshards.map((text) =>
    h("p", { class: text.includes("local") ? "step local" : "step" }, `${role === "in" ? "before" : "after"}: ${text}`),
  );
  const held = tensor.shape.length ? heldIndices(tensor, inspected.device) : "the scalar";
  const holds = `Device ${inspected.device} ${role === "stored" ? "stores" : "holds"} `;
  return h(
    "li",
    { class: `tensor ${role}` },
    h("p", {}, h("b", {}, role), " ", title),
    h("p", { class: "detail" }, `${tensor.dtype} [${tensor.shape.join(", ")}]: ${tensor.holding}`),
    role === "in" && reshards,
    slicePicture(tensor, inspected.device, first, choose),
    h("p", { class: "detail" }, holds, h("code", { class: "indices" }, held)),
    role !== "in" && reshards,
  );
}

function tensorsPart(op, card) {
  const { from, weights, stages = [0] } = plan.ops[op];
  const [list, fault] = [h("ul"), h("p", { class: "caution", id: "device-fault", role: "alert" })];
  const runsOn = (device) => Number.isInteger(device) && stages.includes(Math.floor(device / devices));
  const [min, max] = [stages[0] * devices, (stages.at(-1) + 1) * devices - 1];
  const input = h("input", { type: "number", min, max, oninput: () => show(input.valueAsNumber) });
  const choose = (device) => show((input.value = device));
  const link = (other) => opLink(other, relativeTo(moduleOf(op), plan.ops[other].name));

  function show(device) {
    const spans = stages.map((stage) => listDevices(range(devices).map((rank) => stage * devices + rank)));
    input.setAttribute("aria-invalid", !runsOn(device));
    fault.textContent = runsOn(device) ? "" : `Give one of the devices that run this op: ${spans.join(", ")}.`;
    if (!runsOn(device)) {
      replaceContent(list);
      return fault.scrollIntoView({ block: "nearest" });
    }
    inspected.device = device;
    const part = (tensor, role, title) => tensorPart(tensor, role, title, device - (device % devices), choose);
    const inputs = card.inputs.map((tensor, at) => {
      const stored = card.stored[at];
      const title = [link(from[at]), stored && h("span", { class: "muted" }, " a copy of that weight")];
      return [stored && part(stored, "stored", link(weights[at])), part(tensor, "in", title)];
    });
    replaceContent(list, inputs, card.outputs.map((tensor) => part(tensor, "out", null)));
  }
  choose(runsOn(inspected.device) ? inspected.device : min + (inspected.device % devices));
  return [h("h4", {}, "Who holds which slice", h("label", {}, "Device", input)), fault, list];
}

function sourcePart(op) {
  const [place, code] = plan.sources[plan.ops[op].source];
  return (
    place &&
    h(
      "p",
      { class: "source-line" },
      h("code", {}, code),
      h("span", { class: "muted", title: place }, place.replace(/^.*\/(site|dist)-packages\//, "")),
    )
  );
}

function membersPart(op, members) {
  const button = (member) =>
    h(
      "button",
      { "data-op": member, "aria-pressed": String(member === op) },
      relativeTo(moduleOf(op), plan.ops[member].name),
    );
  const ontoggle = (event) => (inspected.listsMembers = event.target.open);
  return h(
    "details",
    { open: inspected.listsMembers && "", ontoggle },
    h("summary", {}, `${members.length} ops share this box`),
    h("div", { class: "members" }, members.map(button)),
  );
}

function otherPlanPart(op) {
  if (!Object.hasOwn(plan.resplit, op)) return null;
  const [splits, strategy, , words] = plan.resplit[op] ?? [[], "no such op", "", []];
  return h("p", { class: "chips" }, h("b", {}, "≠"), `${plan.otherName}:`, chips(splits), h("code", {}, strategy), markTags(words));
}

/** `members` are the ops that share its box in the graph. */
function inspect(op, members) {
  const card = plan.cards[plan.ops[op].card];
  const tensors = tensorsPart(op, card);
  const onclick = () => {
    $("inspector").scrollBy(0, tensors[0].getBoundingClientRect().top - $("inspector").getBoundingClientRect().top);
    tensors[0].querySelector("input").focus();
  };
  const hadFocus = $("inspector").contains(document.activeElement);
  replaceContent(
    $("inspector"),
    h(
      "div",
      { class: "heading" },
      h("h3", {}, breakable(plan.ops[op].name)),
      HAS_ADDRESS && h("button", { onclick: () => copy(new URL(fragmentOf(op), location.href).href) }, "Copy link"),
    ),
    h("p", { class: "chips" }, chips(card.splits), h("code", { id: "strategy" }, card.strategy), markTags([plan.ops[op].where ?? [], card.marks].flat())),
    otherPlanPart(op),
    plan.withoutRule.includes(op) && h("p", { class: "caution" }, "It has no rule, so it is replicated."),
    sourcePart(op) || null,
    h("dl", { class: "facts" }, card.figures.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)))),
    card.calls.map((call) => h("p", { class: "caution small" }, call)),
    card.notes.map((note) => h("p", { class: "muted small" }, note)),
    members.length > 1 && membersPart(op, members),
    card.strategies.length > 2 && h("button", { class: "link jump", onclick }, "Who holds which slice ↓"),
    strategiesPart(op, card),
    tensors,
  );
  $("inspector").scrollTop = 0;
  if (hadFocus) $("inspector").focus({ preventScroll: true });
}
