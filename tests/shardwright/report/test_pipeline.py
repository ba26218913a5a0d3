"""A pipeline in every view: the summary, `explain`, the page, and the exports."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch
from one_process import Net
from playwright.sync_api import expect
from torch import nn

import shardwright
from costmodel.units import format_bytes
from tests.shardwright.report import job
from tests.shardwright.report.test_page import FITS, OVERLAPS, copy_pin, select, values

STAGES, MICRO_BATCHES = job.PIPED["stages"], job.PIPED["micro_batches"]


def test_the_summary_and_explain_list_the_stages_and_draw_the_bubbles(run, piped_plan):
    program, text = piped_plan.program, run("explain", "piped.json")[1]
    assert "4 stages (1F1B)" in str(piped_plan) and "in bubbles" in str(piped_plan)
    for shown in str(piped_plan), text:
        for at, stage in enumerate(program.stages):
            size = format_bytes(stage.memory.total_bytes)
            assert re.search(rf"^ *{at} +{2 * at}–{2 * at + 1} .* {size}$", shown, re.M)
    lanes = re.findall(r"^ +\d ([<>o.]+)$", text, re.M)
    waits = [len(lane) - len(lane.lstrip(".")) for lane in lanes]
    assert len(lanes) == STAGES and waits[0] == 0 < waits[-1] and waits == sorted(waits)
    assert "Runs in stages 0, 3" in run("explain", "piped.json", "table.weight")[1]


def test_the_trace_has_a_schedule_that_could_run_and_each_stages_step(run, piped_plan):
    assert run("report", "piped.json", "-o", "trace.json")[0] == 0
    records = json.loads(Path("trace.json").read_text())["traceEvents"]
    spans = [record for record in records if record["ph"] == "X"]
    passes = {(r["tid"], r["name"]): r for r in spans if r["pid"] == 1}
    assert len(passes) == STAGES * (2 * MICRO_BATCHES + 1)
    lanes = range(1, STAGES + 1)
    for number in range(1, MICRO_BATCHES + 1):
        way = [passes[lane, f"forward {number}"] for lane in lanes]
        way += [passes[lane, f"backward {number}"] for lane in reversed(lanes)]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(way))
    for process, stage in enumerate(piped_plan.program.stages, 2):
        end_us = max(r["ts"] + r["dur"] for r in spans if r["pid"] == process)
        assert end_us == pytest.approx(1e6 * piped_plan.step_time_s, abs=1e-3)
        held = [sum(r["args"].values()) for r in records if (r["pid"], r["ph"]) == (process, "C")]
        assert max(held) == stage.memory.total_bytes


def test_dot_names_each_ops_stages_and_the_sends_between_them(run, piped_plan):
    assert run("report", "piped.json", "-o", "piped.dot")[0] == 0
    source = Path("piped.dot").read_text(encoding="utf-8")
    assert re.search(r'label="table:weight\\n.*\\nstages 0, 3"', source)
    sends = re.findall(r'label="send \d\S* \w+ (next stage|\d stages on)', source)
    assert sends.count("next stage") >= STAGES - 1 and "3 stages on" in sends


def test_the_page_shows_the_schedule_and_each_stages_timeline(visit, run, folder, piped_plan):
    assert run("report", "piped.json", "-o", "piped.html")[0] == 0
    page, program = visit(folder / "piped.html"), piped_plan.program
    assert sum(values(page, "#step-time dd data")) == pytest.approx(program.time_s, rel=1e-9)
    expect(page.locator("#step-time")).to_contain_text("bubble")
    peaks = [stage.memory.total_bytes for stage in program.stages]
    assert values(page, "#stages [data-label=peak] data") == peaks
    expect(page.locator("#stages .runs").last).to_contain_text(re.compile(r"linear#1|alert"))
    expect(page.locator("#schedule .part-backward")).to_have_count(STAGES * MICRO_BATCHES)
    page.locator("#schedule .part-forward").nth(2).hover()
    expect(page.locator("#pass")).to_contain_text("Stage 0, forward of micro-batch 3")
    expect(page.locator("#schedule .followed")).to_have_count(2 * STAGES)
    page.locator("#schedule").focus()
    for key in "Home", "ArrowRight", "ArrowDown", "ArrowDown", "ArrowLeft":
        page.keyboard.press(key)
    expect(page.locator("#pass")).to_contain_text("Stage 2, forward of micro-batch 1")

    for stage in 0, STAGES - 1:
        page.locator(f"[data-stage='{stage}']").click()
        expect(page.locator("#time-stage")).to_have_value(str(stage))
        assert values(page, "#tracks h3 > :visible data") == [peaks[stage]]
    expect(page.locator(".node.send").first).to_contain_text("send")
    assert page.evaluate(OVERLAPS) == [] and page.locator("img").count() == 0
    select(page, "blocks.7.2:linear#1")
    (stage,) = program.by_name["blocks.7.2:linear#1"].stages
    expect(page.locator("#inspector .mark").first).to_have_text(f"stage {stage}")
    device = page.get_by_label("Device", exact=True)
    expect(device).to_have_value(str(2 * stage))
    assert stage and set(re.findall(r"\d+", page.locator(".cells").last.inner_text())) == {
        str(2 * stage),
        str(2 * stage + 1),
    }
    device.fill("0")
    expect(page.locator("#device-fault")).to_contain_text(f"{2 * stage},{2 * stage + 1}.")
    expect(page.locator(".tensor")).to_have_count(0)
    assert copy_pin(page, page.locator(".offer").first).endswith(f" --stages {STAGES}")
    page.set_viewport_size({"width": 360, "height": 820})
    page.wait_for_function("() => document.documentElement.scrollWidth === 360")


def test_the_changes_to_a_pipeline_add_up(visit, run, folder, piped_plan, lean_plan):
    assert run("report", "lean.json", "piped.json", "-o", "both.html")[0] == 0
    page, (a, b) = visit(folder / "both.html"), (lean_plan.program, piped_plan.program)
    expect(page.locator(".figures tr", has_text="stages")).to_have_text("stages14")
    assert sum(values(page, "[data-label=time] data")) == pytest.approx(b.time_s - a.time_s)
    change_bytes = b.memory.total_bytes - a.memory.total_bytes
    assert sum(values(page, "[data-label=memory] data, #other-memory data")) == change_bytes

    expect(page.locator("#pipeline h2")).to_contain_text("Pipeline of piped.json")
    expect(page.locator("#schedule .part-backward")).to_have_count(STAGES * MICRO_BATCHES)
    warnings = re.findall(r"Warning: (.*?)\. ", run("explain", "piped.json")[1])
    assert warnings
    for title in warnings:
        expect(page.locator("#warnings")).to_contain_text(f"piped.json {title}")
    for width in 1366, 800, 390:
        page.set_viewport_size({"width": width, "height": 820})
        page.wait_for_function(f"() => {FITS}")


def test_an_interleaved_plan_shows_each_virtual_stage(visit, run, folder):
    def forward(net, x):
        return net.layers(x).square().mean()

    model = Net(forward, layers=nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))))
    options = {"stages": 2, "micro_batches": 3, "schedule": "interleaved"}
    plan = shardwright.plan(model, torch.empty(6144, 2048), cluster="2xH100", **options)
    plan.save(folder / "turns.json")
    text = run("explain", "turns.json")[1]
    assert "interleaved 1F1B, 2 virtual stages each" in text and "layers.1 and 1 more" in text
    for name in "turns.html", "turns.dot", "turns.trace.json":
        assert run("report", "turns.json", "-o", name)[0] == 0
    assert "backward 3, virtual stage 2" in (folder / "turns.trace.json").read_text()
    page = visit(folder / "turns.html")
    expect(page.locator("#stages .runs").last).to_have_text("layers.1layers.3")
    page.locator("#schedule .part-forward").nth(3).hover()
    expect(page.locator("#pass")).to_contain_text("(virtual stage 2), forward of micro-batch 1")
    expect(page.locator("#schedule .followed")).to_have_count(8)
