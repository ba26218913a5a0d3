// A pipeline's schedule: a lane for each stage, hatched where it waits. Times are microseconds.

const [LEAST_PARTED_PIXELS, DIGIT_PIXELS] = [4, 7];

function passText(pass) {
  if (!pass) return "Point at a pass, or use the arrow keys, to follow its micro-batch through the stages.";
  const what = pass.batch ? `${pass.part} of micro-batch ${pass.batch}` : "once a step";
  const virtual = pass.virtual === null ? "" : ` (virtual stage ${pass.virtual})`;
  const send = pass.send ? `, then a send of ${formatMicroseconds(pass.send)}` : "";
  const figures = `: ${formatMicroseconds(pass.time)}${send}, at ${formatMicroseconds(pass.start)}`;
  return [h("b", {}, `Stage ${pass.stage}${virtual}, ${what}`), figures];
}

function drawPass({ part, batch, virtual, start, time, send }, { lanes, length, microBatches }, width) {
  const turn = Math.floor((virtual ?? 0) / lanes.length) % 2;
  const [left, share] = [start / length, time / length];
  const style = `left: ${100 * left}%; width: ${100 * share}%; --sending: ${Math.min(50, (100 * send) / (time || 1))}%; --turn: ${turn}`;
  const hasRoom = share * width > DIGIT_PIXELS * String(microBatches).length + 2;
  return h("i", { class: `part-${part}${share * width > LEAST_PARTED_PIXELS ? " apart" : ""}`, style }, hasRoom && batch);
}

/** In the order that they run. */
function passesOf(lane, stage) {
  const passes = Object.entries(lane).flatMap(([part, [send, slots]]) =>
    slots.map(([start, time, batch, virtual]) => ({ stage, part, batch: part === "once" ? null : batch, virtual, start, time, send })),
  );
  return passes.sort((a, b) => a.start - b.start);
}

function startSchedule(section, schedule) {
  const [picture, readout] = [section.querySelector(".schedule"), section.querySelector(".pass")];
  const lanes = schedule.lanes.map(passesOf);
  let current = null;

  function follow(pass) {
    current = pass;
    for (const each of lanes.flat()) {
      each.element?.classList.toggle("followed", Boolean(each.batch) && each.batch === pass?.batch);
      each.element?.classList.toggle("current", each === pass);
    }
    replaceContent(readout, passText(pass));
  }
  const move = (next) => () => follow(current ? (next(lanes[current.stage]) ?? current) : lanes[0][0]);
  const along = (count) => move((lane) => lane[lane.indexOf(current) + count]);
  /** The same pass of the same micro-batch. Of several virtual stages, it takes the nearest. */
  const across = (count) =>
    move(() => {
      const alike = (lanes[current.stage + count] ?? []).filter((x) => x.part === current.part && x.batch === current.batch);
      const distance = (pass) => Math.abs(pass.virtual - current.virtual - count);
      return alike.sort((a, b) => distance(a) - distance(b))[0];
    });
  onKeys(picture, {
    ArrowRight: along(1),
    ArrowLeft: along(-1),
    ArrowDown: across(1),
    ArrowUp: across(-1),
    Home: move((lane) => lane[0]),
    End: move((lane) => lane.at(-1)),
    Escape: () => follow(null),
  });

  // Passes can be thinner than a finger, so a lane takes the pointer, and picks the nearest.
  const tracks = lanes.map((lane) => {
    const point = ({ clientX, currentTarget }) => {
      const { left, width } = currentTarget.getBoundingClientRect();
      const time = ((clientX - left) / width) * schedule.length;
      const distance = (pass) => Math.max(pass.start - time, time - pass.start - pass.time, 0);
      const nearest = lane.reduce((best, pass) => (distance(pass) < distance(best) ? pass : best));
      if (nearest !== current) follow(nearest);
    };
    return h("div", { class: "passes", "aria-hidden": "true", onpointermove: point, onpointerdown: point });
  });
  const scale = h("div", { class: "ticks", "aria-hidden": "true" });
  picture.style.setProperty("--lane", `${clamp(Math.round(200 / lanes.length), 16, 30)}px`);
  replaceContent(picture, tracks.map((track, stage) => [h("span", {}, `stage ${stage}`), track]), scale);
  picture.addEventListener("pointerleave", () => document.activeElement === picture || follow(null));
  new ResizeObserver(() => {
    const width = scale.clientWidth;
    tracks.forEach((track, at) => replaceContent(track, lanes[at].map((pass) => (pass.element = drawPass(pass, schedule, width)))));
    replaceContent(scale, timeTicks(0, schedule.length, width));
    follow(current);
  }).observe(scale);
  follow(null);
}

function startPipelines() {
  document.querySelectorAll(".pipeline").forEach((section, at) => startSchedule(section, plan.schedules[at]));
}
