"""Where the experts are, in the summary, `explain` and the page."""

import re

import pytest
import torch
from harness import mixtures
from playwright.sync_api import expect
from small_models import floats

import shardwright
from executor.comm.blocks import take
from tests.shardwright.report.test_page import select, values


@pytest.fixture(scope="module")
def layer(folder):
    """The op of a plan that is saved as experts.json, and each device's expert."""
    batch = floats(16, 8), floats(16, 8)
    options = {"cluster": "8xH100", "mode": "fsdp+expert", "mesh": (2, 4)}
    options["pins"] = {"experts": ((8, 1),) * 3 + ((4, 1, 1),) * 2}
    plan = shardwright.plan(mixtures.by_hand().double(), batch, **options)
    plan.save(folder / "experts.json")
    assert "\nExperts: In 1 layer, 4 experts are expert parallel" in str(plan)
    (op,) = (op for op in plan.program.ops if op.kind == "experts")
    stack = torch.arange(4).view(4, 1, 1)
    held = [take(stack, [], op.inputs[3].layout, (0, 1), (2, 4), divmod(n, 4)) for n in range(8)]
    return op, [int(each) for each in held]


def homes_in(text):
    pairs = re.findall(r"expert (\d)\s+devices (\d), (\d)", text)
    homes = {int(device): int(expert) for expert, *devices in pairs for device in devices}
    return [homes[device] for device in range(8)]


def test_explain_gives_each_device_the_experts_that_the_executor_does(run, layer):
    op, held = layer
    assert homes_in(run("explain", "experts.json")[1]) == held
    assert "combined by all-to-all on axis 1" in run("explain", "experts.json", op.name)[1]


def test_the_page_shows_the_same_and_its_times_add_up(visit, run, folder, layer):
    assert run("report", "experts.json", "-o", "experts.html")[0] == 0
    page, (op, held) = visit(folder / "experts.html"), layer
    assert homes_in(page.locator("#experts").inner_text()) == held
    expect(page.get_by_role("link", name="Experts")).to_be_visible()
    expect(page.locator("#experts")).to_contain_text("assume that the busiest device")
    (step_s,) = values(page, "[data-figure=step_time_s]")
    assert sum(values(page, ".costs data")) == pytest.approx(step_s, rel=1e-9)
    select(page, op.name)
    expect(page.locator("#inspector .split-expert").first).to_have_text("batch+expert")
    expect(page.locator(".node[aria-current=true] .inside")).to_contain_text("all-to-all")
