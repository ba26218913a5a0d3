// Draws each mesh axis over the cluster's nodes, filling the devices of one group along it.

const MOST_NODES_DRAWN = 4;
const DEVICES_IN_A_ROW = 8;
const FIRST_DRAWN = plan.slowest * devices; // the picture is of the slowest stage
const DRAWN_IN_A_NODE = plan.stageDevicesPerNode;

function groupAlong(axis, rank) {
  const stride = product(plan.mesh.slice(axis + 1));
  const first = rank - coordinatesOf(rank)[axis] * stride;
  return range(plan.mesh[axis]).map((index) => first + index * stride);
}

/** `node` counts from the stage's first. */
function drawNode(node) {
  const count = DRAWN_IN_A_NODE;
  const first = FIRST_DRAWN + node * count;
  const cells = range(count).map((index) => {
    const rank = first + index;
    const title = `device ${rank}, at (${coordinatesOf(rank).join(", ")}) in the mesh`;
    const onpointerenter = () => fillGroups(rank);
    return h("span", { class: "device", "data-rank": rank, title, onpointerenter }, String(rank));
  });
  const style = `grid-template-columns: repeat(${Math.min(count, DEVICES_IN_A_ROW)}, 1fr)`;
  const size = count < DEVICES_IN_A_ROW ? " small" : "";
  return h("div", { class: `machine${size}` }, `node ${Math.floor(first / plan.devicesPerNode)}`, h("div", { style }, cells));
}

function fillGroups(rank) {
  for (const picture of document.querySelectorAll("[data-axis]")) {
    const group = groupAlong(Number(picture.dataset.axis), rank);
    picture.setAttribute("aria-label", `Devices ${listDevices(group)} form one group.`);
    for (const cell of picture.querySelectorAll(".device")) {
      cell.classList.toggle("grouped", group.includes(Number(cell.dataset.rank)));
    }
  }
}

function drawMesh() {
  const nodes = devices / DRAWN_IN_A_NODE;
  for (const picture of document.querySelectorAll("[data-axis]")) {
    const group = groupAlong(Number(picture.dataset.axis), FIRST_DRAWN);
    const touched = group.map((rank) => Math.floor((rank - FIRST_DRAWN) / DRAWN_IN_A_NODE));
    const fitsAll = nodes <= (plan.mesh.length > 2 ? 2 : MOST_NODES_DRAWN);
    const shown = fitsAll ? range(nodes) : [...new Set([...touched, 1])].slice(0, 2);
    const rest = nodes - shown.length;
    const more = `and ${rest} more node${rest > 1 ? "s" : ""}; the group is ${listDevices(group)}`;
    replaceContent(picture, shown.map(drawNode), rest > 0 && h("span", { class: "muted small" }, more));
  }
  fillGroups(FIRST_DRAWN);
}
