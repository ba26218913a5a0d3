// Starts the parts of the page, and joins them: any op's name leads to it in the graph.

function goTo(op) {
  $("graph").scrollIntoView();
  select(op);
  markSelection().element.focus({ preventScroll: true });
}

function followAddress() {
  const name = new URLSearchParams(location.hash.slice(1)).get("op");
  const op = plan.ops.findIndex((each) => each.name === name);
  if (op >= 0) goTo(op);
  else if (name !== null) notify(`The link names ${name}, and this plan has no such op.`);
}

document.addEventListener("click", (event) => {
  const [link, anchor] = [event.target.closest("[data-op]"), event.target.closest("a[href]")];
  if (link) ($("inspector").contains(link) ? select : goTo)(Number(link.dataset.op));
  const stage = event.target.closest("[data-stage]");
  if (stage) {
    showStage(Number(stage.dataset.stage));
    $("timeline").scrollIntoView();
    $("tracks").focus({ preventScroll: true });
  }
  if (anchor) {
    // In a notebook's frame, following the link would load the notebook there.
    event.preventDefault();
    const section = document.querySelector(anchor.getAttribute("href"));
    section.tabIndex = -1;
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  }
});

drawMesh();
startGraph();
startSearch();
startTimeline();
startPipelines();
followAddress();
addEventListener("hashchange", followAddress);
document.documentElement.dataset.ready = "";
