"""The page, as a reader uses it in Chromium. `visit` also fails on errors and on requests."""

import ast
import itertools
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from playwright.sync_api import expect

import shardwright
from costmodel.layout import slices
from costmodel.units import format_bytes, format_seconds
from executor.comm.blocks import take
from shardwright.plans import Plan
from shardwright.report.costs import costliest_collectives, costliest_ops
from shardwright.report.outline import Outline
from tests.shardwright.report import job

ROOT = Path(__file__).parents[3]
# Whether the page, and each card with its tables, stays within its width.
FITS = """[document.documentElement, ...document.querySelectorAll(".card, .card td")].every(
  (box) => box.scrollWidth <= box.clientWidth + 1)"""
PANEL_IS_IN_SIGHT = """["h3", ".facts"].every((part) => {
  const { top, bottom } = document.querySelector(`#inspector ${part}`).getBoundingClientRect();
  return top >= 0 && bottom <= innerHeight;
})"""


def select(page, name):
    page.locator("#search").fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#inspector h3")).to_have_text(name)


def copy_pin(page, offer):
    offer.get_by_role("button").click()
    expect(page.locator("#notice")).to_contain_text("Copied --pin")
    return page.evaluate("navigator.clipboard.readText()")


def values(page, selector):
    return page.locator(selector).evaluate_all("all => all.map((data) => Number(data.value))")


def seconds(text):
    amount, unit = text.split() or (0, "s")
    return float(amount) * {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}[unit]


def input_slices(plan, name):
    ends = plan.program.by_name[name].inputs
    shapes = [plan.program.by_name[end.op].outputs[end.output].shape for end in ends]
    return tuple(
        slices(len(shape), end.layout, plan.program.mesh)
        for shape, end in zip(shapes, ends, strict=True)
    )


def replan(run, pin_words):
    options = ["--cluster", "4xA100-80GB", "--mesh", "2x2", "-o", "pinned.json"]
    status, _, errors = run("plan", job.__file__, *options, *pin_words)
    assert status == 0, errors
    return Plan.load("pinned.json")


def test_open_a_block_select_an_op_and_copy_a_pin_that_plan_keeps(visit, run, shell_words, plan):
    page = visit()
    block = page.locator(".node.folder")
    expect(block).to_contain_text(f"blocks.0–2×{job.BLOCKS}")
    block.click()
    page.locator("#trail select").select_option(label="blocks.1 (2 of 3)")
    page.locator(".node.box[title='blocks.1.up:linear#1']").click()

    expect(page.locator("#inspector h3")).to_have_text("blocks.1.up:linear#1")
    expect(page.locator(".source-line")).to_contain_text("self.down(self.up(x).relu())")
    chosen = ast.literal_eval(page.locator("#strategy").inner_text())
    assert chosen == input_slices(plan, "blocks.1.up:linear#1")

    offer = page.locator(".offer:not(.chosen)").first
    wanted = ast.literal_eval(offer.locator("code").inner_text())
    pinned = replan(run, shell_words(copy_pin(page, offer)))
    assert wanted != chosen
    assert {input_slices(pinned, f"blocks.{n}.up:linear#1") for n in range(job.BLOCKS)} == {wanted}

    page.get_by_label("Pin all 3").uncheck()
    assert shell_words(copy_pin(page, offer))[1].startswith("blocks.1.up:linear#1=")


def test_search_lists_alike_ops_once_and_marks_the_block_that_holds_them(visit):
    page = visit()
    page.keyboard.press("/")
    page.keyboard.type("DOWN linear")
    expect(page.get_by_role("option")).to_have_text(["blocks.0.down:linear#1×3"])
    expect(page.locator(".node.found")).to_contain_text("blocks.0–2")
    page.get_by_role("option").click()
    expect(page.locator(".node[aria-current=true]")).to_contain_text("down")

    page.locator("#search").fill("blocks.2.out.weight")  # its name in the state dict
    expect(page.locator("#results code")).to_have_text(["blocks.2.out:weight"])
    page.locator("#search").fill("nowhere")
    expect(page.locator("#results")).to_have_text("No op has such a path")


def test_the_figures_are_the_summarys_the_parts_add_up_and_the_mesh_shows_its_groups(visit, plan):
    page, summary = visit(), plan.summary()
    for key in "step_time_s", "peak_memory_bytes", "lower_bound_s", "capture_s", "search_s":
        spell = format_seconds if key.endswith("_s") else format_bytes
        assert set(values(page, f"[data-figure={key}]")) == {summary[key]}
        assert set(page.locator(f"[data-figure={key}]").all_inner_texts()) == {spell(summary[key])}
    assert page.locator("[data-figure=mesh]").inner_text() == "2x2"
    assert format_seconds(summary["step_time_s"]) in page.locator("#verdict").inner_text()
    for kind, count in summary["collectives"].items():
        assert sum(values(page, f"[data-count={kind}]")) == count
    assert len(summary["baselines"]) == 7
    for style, figures in summary["baselines"].items():
        shown = values(page, f"[data-style='{style}'] data")
        assert shown == [figures["step_time_s"], figures["peak_memory_bytes"]]

    step_s = pytest.approx(summary["step_time_s"], rel=1e-9)
    assert sum(values(page, "#step-time dd data")) == step_s
    assert sum(values(page, ".costs data")) == step_s
    assert sum(values(page, "#peak-memory dd data")) == summary["peak_memory_bytes"]
    for by in "module", "tensor":
        assert sum(values(page, f"#peak-by-{by} data")) == summary["peak_memory_bytes"]
    assert sum(values(page, "#graph-times data")) == step_s
    exposed_s = pytest.approx(sum(values(page, "#step-time div:has([data-count]) dd data")))
    assert sum(values(page, "#axis-times data")) == exposed_s
    assert sum(values(page, "#costly-calls data")) == exposed_s
    drawn_s = sum(map(seconds, page.locator(".node .time").all_inner_texts()))
    assert drawn_s == pytest.approx(values(page, "#graph-times data")[0], rel=0.005)
    expect(page.locator("#timeline .legend").last.locator("span")).to_have_count(6)
    for line in str(plan).splitlines()[1:7]:  # the summary's opening
        expect(page.locator("#verdict")).to_contain_text(line.partition(":")[2].strip())
    counts = page.locator("#costly-calls td:nth-child(2)").all_inner_texts()
    assert sum(int(count[1:]) for count in counts) == sum(summary["collectives"].values())
    for card in "#step-time", "#peak-memory", "#baselines", "#timeline":
        expect(page.locator(f"{card} .tag")).to_have_text("predicted")

    page.locator("[data-axis='0'] [data-rank='3']").hover()
    expect(page.locator("[data-axis='0'] .grouped")).to_have_text(["1", "3"])
    expect(page.locator("[data-axis='1'] .grouped")).to_have_text(["2", "3"])


@pytest.mark.parametrize("name", ["blocks.0.qkv:linear#1", "head:linear#1"])
def test_a_device_is_said_to_hold_the_slice_that_the_executor_gives_it(visit, plan, name):
    page, op, mesh = visit(), plan.program.by_name[name], plan.program.mesh
    select(page, name)
    made = op.outputs[0]
    assert made.layout[1].outer == 3 or made.shape[made.layout[1].dim] % 2  # by head, or uneven
    whole = torch.arange(torch.Size(made.shape).numel()).view(made.shape)
    for device, coordinates in enumerate(itertools.product(*map(range, mesh))):
        page.get_by_label("Device", exact=True).fill(str(device))
        tensor, held = page.locator(".tensor").last, whole
        for dim, spans in enumerate(tensor.locator(".indices").inner_text()[1:-1].split(", ")):
            ends = [map(int, pair) for pair in re.findall(r"(\d+):(\d+)", spans)]
            if ends:
                held = held.index_select(dim, torch.cat([torch.arange(*pair) for pair in ends]))
        assert torch.equal(held, take(whole, [], made.layout, (0, 1), mesh, coordinates))
        assert set(tensor.locator(".held").all_inner_texts()) == {str(device)}


def test_a_gathered_weight_is_shown_as_it_is_stored_too(visit, run, folder, lean_plan):
    assert run("report", "lean.json", "-o", "lean.html")[0] == 0
    page = visit(folder / "lean.html")
    select(page, "blocks.1.0:linear#1")
    page.get_by_label("Device", exact=True).fill("1")
    stored, used = page.locator(".stored").first, page.locator(".stored + .in").first
    expect(stored).to_contain_text(re.compile(r"weight.*float32 \[32, 16\]"))
    expect(stored.locator(".indices")).to_have_text(re.compile(r"\[16:32, :\]|\[:, 8:16\]"))
    expect(used).to_contain_text("bfloat16 [32, 16]: full size")
    assert "stored as blocks.1.0:weight" in run("explain", "lean.json", "blocks.1.0:linear#1")[1]


def test_a_reload_or_a_link_finds_the_op_and_a_phone_shows_its_panel(visit):
    page, name = visit(width=390), f"odd.{job.SHELL}:linear#1"
    select(page, name)
    assert page.evaluate(PANEL_IS_IN_SIGHT)
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#notice")).to_contain_text("Copied")
    link = page.evaluate("navigator.clipboard.readText()")
    page.locator(".node.folder").click()
    page.locator("[title='blocks.0.up:linear#1']").click()
    page.reload()
    expect(page.locator("#inspector h3")).to_have_text("blocks.0.up:linear#1")
    page.goto(link)
    expect(page.locator("#inspector h3")).to_have_text(name)
    assert page.evaluate(PANEL_IS_IN_SIGHT) and page.evaluate(FITS)
    page.goto(f"{link}%")
    expect(page.locator("#notice")).to_contain_text("this plan has no such op")


def test_edges_carry_their_collectives_and_warnings_lead_to_their_ops(visit, plan):
    page = visit()
    select(page, "blocks.1.qkv:linear#1")
    ops = [op for op in plan.program.ops if op.name.startswith("blocks.1")]
    planned = [call for op in ops for step in op.reshards for call in step.collectives()[:1]]
    drawn = [text.partition(" · ")[0] for text in page.locator(".node .call").all_inner_texts()]
    assert sorted(drawn) == sorted(
        f"{call.kind.replace('_', '-')} {format_bytes(call.bytes)}" for call in planned
    )
    expect(page.locator(".node.calls.all-to-all").first).to_contain_text("all-to-all")
    expect(page.locator(".arrow.all_to_all").first).not_to_have_css("stroke-dasharray", "none")
    expect(page.locator(".arrow.calls").first).to_have_css("stroke-dasharray", "none")

    expect(page.locator("#warnings")).to_contain_text("6 heads can't be split 4 ways")
    page.locator("#warnings li", has_text="has no rule").get_by_role("button").click()
    expect(page.locator("#inspector h3")).to_have_text(plan.summary()["ops_without_rule"])
    expect(page.locator(".node[aria-current=true]")).to_contain_text("no rule")


def test_the_graph_zooms_and_pans(visit):
    page = visit()
    node, view = page.locator(".node.folder"), page.locator("#viewport")
    view.scroll_into_view_if_needed()
    width = node.bounding_box()["width"]
    for _ in range(3):
        page.get_by_label("Zoom in", exact=True).click()
    before = node.bounding_box()
    assert before["width"] == pytest.approx(width * 1.25**3, abs=1)

    frame = view.bounding_box()
    x, y = frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 60, steps=3)
    page.mouse.up()
    assert node.bounding_box()["y"] == pytest.approx(before["y"] - 60, abs=1)
    expect(page.locator("#trail")).to_have_text("whole model")  # a drag is no click

    page.locator("#zoom-fit").click()
    assert view.evaluate("view => view.scrollHeight - view.clientHeight") == 0


def test_the_keyboard_alone_reaches_a_block_a_pin_and_the_timeline(visit):
    page = visit()

    def tab_to(selector):
        for _ in range(80):
            page.keyboard.press("Tab")
            if page.evaluate("wanted => document.activeElement.matches(wanted)", selector):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab doesn't reach {selector}")

    tab_to(".node.folder")
    tab_to("[title='blocks.0.out:linear#1']")
    page.keyboard.press("i")
    tab_to(".offer button")
    expect(page.locator("#notice")).to_contain_text("--pin 'blocks.*.out:linear#1=")
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    expect(page.locator(".node.folder")).to_be_focused()

    tab_to("#tracks")
    for key in "ArrowRight", "PageDown":
        page.keyboard.press(key)
    name = page.locator("#readout button").inner_text()
    page.keyboard.press("Enter")
    expect(page.locator("#inspector h3")).to_have_text(name)


def test_the_timelines_lanes_are_filled_by_their_shares_of_the_step(visit, plan):
    page = visit()
    moving_s = (
        sum(call.time_s for call in plan.program.stages[0].collectives())
        - plan.program.stages[0].hidden_s
    )
    shares = {}
    for lane in "compute", "communication":
        outline = page.locator(f"#lane-{lane} path").first.get_attribute("d")
        heights = [1 - float(top) for top in re.findall(r"V(-?[\d.]+)h1", outline)]
        shares[lane] = sum(heights) / len(heights)
    assert shares["communication"] == pytest.approx(moving_s / plan.step_time_s, abs=1e-3)
    assert sum(shares.values()) == pytest.approx(1, abs=1e-3)
    expect(page.locator("#lane-memory path")).to_have_count(6)
    expect(page.locator("#summed")).to_have_count(0)
    expect(page.locator("#savings b")).to_have_text([re.compile("^ZeRO-2 for")])


def test_the_overlapped_lane_has_each_collectives_full_time(visit, run, folder, lean_plan):
    assert run("report", "lean.json", "-o", "lean.html")[0] == 0
    page, program = visit(folder / "lean.html"), lean_plan.program
    assert values(page, "[data-figure=overlapped_s]") == [program.stages[0].hidden_s]
    outline = page.locator("#lane-overlapped path").first.get_attribute("d")
    heights = [1 - float(top) for top in re.findall(r"V(-?[\d.]+)h1", outline)]
    behind_s = sum(
        e.time_s + e.hidden_s for e in program.stages[0].events if e.launched_s is not None
    )
    assert sum(heights) / len(heights) == pytest.approx(behind_s / program.time_s, abs=1e-3)
    page.locator("#lane-overlapped").hover()
    expect(page.locator("#readout")).to_contain_text("exposed of")


def test_the_savings_are_shown_and_still_add_up(visit, run, folder, lean_plan):
    assert run("report", "lean.json", "-o", "lean.html")[0] == 0
    page, program = visit(folder / "lean.html", width=360), lean_plan.program
    for words in "bf16", "4 micro-batches", "checkpointing in 3 of 3 blocks", "offload of table":
        expect(page.locator("#savings")).to_contain_text(words)
    expect(page.locator("#summed")).to_contain_text("summed over the 4 micro-batches")
    step_s = pytest.approx(program.time_s, rel=1e-9)
    assert sum(values(page, "#step-time dd data")) == step_s
    assert sum(values(page, ".costs data")) == step_s
    assert tuple(values(page, "#peak-memory dd data")) == program.memory.parts
    assert values(page, "[data-figure=host_bytes]") == [program.host_bytes]
    counts = page.locator("#costly-calls td:nth-child(2)").all_inner_texts()
    assert sum(int(count[1:]) for count in counts) == len(program.stages[0].collectives())
    outline = page.locator("#lane-memory path").first.get_attribute("d")
    assert min(map(float, re.findall(r"V(-?[\d.]+)h1", outline))) == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    expect(page.locator(".node.folder .mark")).to_have_text("checkpointed")
    expect(page.locator("[title='table:embedding#1'] .mark")).to_have_text("offloaded")
    select(page, "blocks.1.0:linear#1")
    expect(page.locator("#inspector .mark")).to_have_text("recomputed")
    again_s = program.by_name["blocks.1.0:linear#1"].recompute_s
    expect(page.locator(".facts")).to_contain_text(f"recompute{format_seconds(again_s)}")


def test_a_name_full_of_markup_stays_text(visit, run, folder):
    assert run("report", "a.json", "b.json", "-o", "both.html")[0] == 0
    page = visit(folder / "both.html")
    name = f"odd.{job.MARKUP}:linear#1"
    select(page, name)
    expect(page.locator(".node[aria-current=true] .title")).to_have_text(f"odd.{job.MARKUP}")
    expect(page.locator(".source-line")).to_contain_text("<img src=x onerror=alert(2)>")
    assert name in page.locator("#changes").text_content()
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


@pytest.mark.parametrize("module", [job.MARKUP, job.SHELL])
def test_a_copied_pin_is_quoted_for_a_shell(visit, run, shell_words, module):
    page, name = visit(), f"odd.{module}:linear#1"
    select(page, name)
    offer = page.locator(".offer").last
    words = shell_words(copy_pin(page, offer))
    assert len(words) == 2
    wanted = ast.literal_eval(offer.locator("code").inner_text())
    assert input_slices(replan(run, words), name) == wanted


def test_two_plans_show_what_differs_and_the_changes_add_up(visit, run, folder, plan, other_plan):
    assert run("report", "a.json", "b.json", "-o", "both.html")[0] == 0
    page, (a, b) = visit(folder / "both.html"), (plan.summary(), other_plan.summary())
    faster = "a" if a["step_time_s"] < b["step_time_s"] else "b"
    expect(page.locator("h1")).to_contain_text(f"{faster}.json is predicted to be faster")
    expect(page.locator("#cautions")).to_have_count(0)
    expect(page.locator("#openings")).to_contain_text(format_seconds(b["step_time_s"]))
    expect(page.locator(".figures tr", has_text="mode")).to_have_text("modefsdp+tensordata")
    change_s = b["step_time_s"] - a["step_time_s"]
    assert sum(values(page, "[data-label=time] data")) == pytest.approx(change_s, rel=1e-9)
    change_bytes = b["peak_memory_bytes"] - a["peak_memory_bytes"]
    assert sum(values(page, "[data-label=memory] data, #other-memory data")) == change_bytes

    select(page, "blocks.0.up:linear#1")
    other = page.locator("#inspector p.chips", has_text="b.json").locator("code").inner_text()
    assert ast.literal_eval(other) == input_slices(other_plan, "blocks.0.up:linear#1")
    expect(page.locator(".node[aria-current=true] .mark")).to_have_text("≠")


def test_two_plans_are_ranked_by_throughput_and_other_sizes_are_noticed(run):
    def saved(file, rows, width):
        model, batch = torch.nn.Linear(width, width), (torch.ones(rows, width),) * 2
        found = shardwright.plan(model, batch, cluster="1xH100", loss_fn=F.mse_loss)
        found.save(file)
        return found.step_time_s

    def compared(*files):
        assert run("report", *files, "-o", "both.html")[0] == 0
        return Path("both.html").read_text(encoding="utf-8")

    assert saved("few.json", 8, 1024) < saved("many.json", 4096, 1024) < saved("wide.json", 8, 8192)
    text = compared("few.json", "many.json")
    assert "<h1>many.json is predicted to be faster" in text and "The batches differ" in text
    assert "different models" not in text
    assert "different models, of 1.05M and 67.1M parameters" in compared("few.json", "wide.json")


def test_collectives_rank_alike_however_the_blocks_are_folded(lean_plan):
    ops = [
        replace(op, recomputed=False) if op.module.startswith("blocks.1") else op
        for op in lean_plan.program.ops
    ]
    unfolded = replace(lean_plan, program=replace(lean_plan.program, ops=tuple(ops)))
    for ranking in costliest_collectives, costliest_ops:
        first, second = (ranking(each, Outline(each.program)) for each in (lean_plan, unfolded))
        assert first == second


def test_a_plan_displays_itself_in_a_notebook(visit, plan, tmp_path):
    notebook = tmp_path / "notebook.html"
    head = "<meta charset=utf-8><link rel=icon href=data:,><h1>Mine</h1>"
    notebook.write_text(head + plan._repr_html_() * 2, encoding="utf-8")
    page = visit(notebook)
    first, second = (page.locator("iframe").nth(n).content_frame for n in range(2))
    first.get_by_role("link", name="Graph").click()
    first.locator(".node.folder").click()
    expect(first.locator("#trail")).to_contain_text("blocks.0")
    expect(second.locator("#trail")).to_have_text("whole model")
    expect(page.locator("h1")).to_have_css("font-size", "32px")  # the page's styles stay inside


OVERLAPS = """() => {
  const nodes = [...document.querySelectorAll(".node")];
  const boxes = nodes.map((node) => node.getBoundingClientRect());
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  return nodes
    .filter((_, at) => boxes.slice(0, at).some((box) => meet(box, boxes[at])))
    .map((node) => node.textContent);
}"""


@pytest.mark.parametrize(("width", "scheme"), [(1366, "light"), (360, "dark")])
def test_nothing_overlaps_or_runs_off_the_screen(visit, width, scheme):
    page = visit(width=width, color_scheme=scheme)
    for button in ".node.folder", "#every-op", "#trail button":
        page.locator(button).click()
        assert page.locator(".node").count() > 5 and page.evaluate(OVERLAPS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_port_stands_for_arrows_too_many_to_draw(visit, unrolled_plan, run, tmp_path):
    unrolled_plan.save(tmp_path / "loop.json")
    assert run("report", tmp_path / "loop.json", "-o", tmp_path / "loop.html")[0] == 0
    page = visit(tmp_path / "loop.html")
    assert page.evaluate(OVERLAPS) == []
    page.locator(".node.port", has_text="fromweight").last.click()
    expect(page.locator("#inspector h3")).to_have_text(":weight")


@pytest.mark.usefixtures("browser")
def test_the_benchmark_measures_a_plan_file(folder):
    line = [sys.executable, "-m", "benchmarks.report", folder / "a.json", "--runs", "1"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    medians = {row.split()[0]: float(row.split()[1]) for row in done.stdout.splitlines()[1:]}
    assert medians["size"] == round((folder / "a.html").stat().st_size / 1e6, 2)
    assert medians["write"] > 0 and medians["interactive"] > 0
