// The picture of which device holds which slice of a tensor.
//
// A placement is [dim, outer]: it views that dimension as (outer, devices on the axis, rest).
// A negative dim means no split.

const PARTIAL = -2;
const MOST_CELLS_ACROSS = 64;
const MOST_CELLS_DOWN = 32;

/** Sorted ranks in few characters: 0–3, or 0,4, or 0,2…14. */
function listDevices(ranks) {
  const [first, second, last] = [ranks[0], ranks[1], ranks.at(-1)];
  if (ranks.length < 3) return ranks.join(",");
  if (last - first === ranks.length - 1) return `${first}–${last}`;
  const isRegular = ranks.every((rank, index) => rank === first + index * (second - first));
  if (ranks.length <= 4) return ranks.join(",");
  return isRegular ? `${first},${second}…${last}` : `${first},${second} +${ranks.length - 2}`;
}

/** The split dimensions, each cut into so many segments that no slice ends inside one. */
function cutsOf({ shape, layout }) {
  return shape.flatMap((size, dim) => {
    const shards = layout.flatMap(([at, outer], axis) =>
      at === dim ? [{ axis, end: outer * plan.mesh[axis] }] : [],
    );
    const segments = Math.max(1, ...shards.map((shard) => shard.end));
    return shards.length ? [{ dim, size, shards, segments }] : [];
  });
}

function coordinateOf(cut, { axis, end }, segment) {
  return Math.floor((segment * end) / cut.segments) % plan.mesh[axis];
}

/** The indices that a device holds, as in [0:4, :, 512:768 + 1280:1536]. */
function heldIndices(tensor, rank) {
  const coordinates = coordinatesOf(rank);
  const texts = tensor.shape.map(() => ":");
  for (const cut of cutsOf(tensor)) {
    const width = Math.ceil(cut.size / cut.segments);
    const spans = [];
    for (let segment = 0; segment < cut.segments; segment++) {
      if (cut.shards.some((s) => coordinateOf(cut, s, segment) !== coordinates[s.axis])) continue;
      const [start, stop] = [segment * width, Math.min(cut.size, (segment + 1) * width)];
      if (spans.at(-1)?.[1] === start) spans.at(-1)[1] = stop;
      else spans.push([start, stop]);
    }
    const parts = spans.map((span) => span.join(":"));
    texts[cut.dim] = (parts.length > 4 ? [parts[0], parts[1], "…", parts.at(-1)] : parts).join(" + ");
  }
  return `[${texts.join(", ")}]`;
}

/** For each row or column of the picture, the coordinates that hold it, as [axis, value] pairs. */
function bands(cuts, most) {
  const count = Math.min(most, product(cuts.map((cut) => cut.segments)));
  return range(count).map((band) => {
    const pairs = [];
    for (const cut of cuts.toReversed()) {
      const segment = band % cut.segments;
      pairs.push(...cut.shards.map((shard) => [shard.axis, coordinateOf(cut, shard, segment)]));
      band = Math.floor(band / cut.segments);
    }
    return pairs;
  });
}

function caption(cuts, most) {
  const segments = product(cuts.map((cut) => cut.segments));
  const dims = cuts.map((cut) => `dim ${cut.dim}`).join(" × ");
  return segments > most ? `${dims}, first ${most} of ${segments}` : dims;
}

/** The last split dimension runs across, and any others run down. `first` is the stage's first device. */
function slicePicture(tensor, rank, first, choose) {
  const cuts = cutsOf(tensor);
  const [down, across] = [cuts.slice(0, -1), cuts.slice(-1)];
  const [rows, columns] = [bands(down, MOST_CELLS_DOWN), bands(across, MOST_CELLS_ACROSS)];
  const axes = cuts.flatMap((cut) => cut.shards.map((shard) => shard.axis));
  const holders = new Map();
  for (let device = first; device < first + devices; device++) {
    const coordinates = coordinatesOf(device);
    const key = String(axes.map((axis) => coordinates[axis]));
    holders.set(key, [...(holders.get(key) ?? []), device]);
  }
  const cells = rows.flatMap((row) =>
    columns.map((column) => {
      const fixed = new Map([...row, ...column]);
      return holders.get(String(axes.map((axis) => fixed.get(axis))));
    }),
  );
  const labels = cells.map(listDevices);
  const widest = Math.max(...labels.map((label) => label.length));
  const isLabelled = rows.length <= 16 && (widest * 6 + 5) * columns.length <= 310;
  const height = clamp(rows.length * 16, down.length ? 84 : 26, isLabelled ? 256 : 128);
  const grid = h(
    "div",
    {
      class: [
        "cells",
        tensor.layout.some(([dim]) => dim === PARTIAL) ? "partial" : "",
        columns.length > 48 ? "fine" : "",
      ].join(" "),
      style: `height: ${height}px; grid-template: repeat(${rows.length}, minmax(0, 1fr)) / repeat(${columns.length}, minmax(0, 1fr))`,
      role: "img",
      "aria-label": `The slices, with those of device ${rank} filled`,
    },
    cells.map((ranks, index) => {
      const title = `device${ranks.length > 1 ? "s" : ""} ${labels[index]}`;
      const attributes = { class: ranks.includes(rank) && "held", title };
      const text = cuts.length ? labels[index] : title;
      return h("span", { ...attributes, onclick: () => choose(ranks[0]) }, isLabelled && text);
    }),
  );
  return h(
    "div",
    { class: "slices" },
    h("span", { class: "across" }, caption(across, MOST_CELLS_ACROSS)),
    h("span", { class: "down" }, caption(down, MOST_CELLS_DOWN)),
    grid,
  );
}
