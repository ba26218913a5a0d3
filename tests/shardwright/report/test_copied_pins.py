"""Every kind of pin that a page offers, copied in Chromium, pasted in a shell and planned."""

import ast
import fnmatch
import json
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from costmodel.layout import slices
from shardwright.plans import Plan
from tests.shardwright.report import pinned_jobs
from tests.shardwright.report.test_page import copy_pin

pytestmark = pytest.mark.slow

ROUTED = "experts=((4,1),(4,1),(4,1),(2,1,1),(2,1,1))"
# The job, the options that stay, those that only made the first plan, and a split that it has.
CASES = {
    "pipeline": ("long_batch", "--cluster 2x4xH100 --precision bf16", "--stages 2", "batch"),
    "experts": ("mixture", "--cluster 4xH100", f"--mesh 2x2 --pin {ROUTED}", "batch+expert"),
    "sequence": ("long_sample", "--cluster 4xH100", "", "sequence"),
}
IN_EVERY_SPLIT = "experts", "scaled_dot_product_attention"


def kinds_of_pin(data):
    """An op, an offer and whether to pin all alike, for each pin that is new in some respect."""
    seen = set()
    for op in data["ops"]:
        card, twins = data["cards"][op["card"]], data["twins"].get(str(op["leader"]))
        for at, offer in reversed(list(enumerate(card["strategies"]))):
            form = tuple(re.findall("inputs|outputs", offer["pin"]))
            for for_all in (True, False) if twins else (False,):
                traits = {(form, card["kind"]), (form, for_all, at == 0)}
                traits |= {(form, word) for word in offer["splits"]}
                traits |= (
                    {(card["kind"], *offer["splits"])} if card["kind"] in IN_EVERY_SPLIT else set()
                )
                if offer["pin"] and not seen.issuperset(traits):
                    seen |= traits
                    yield op["name"], at, for_all


def slices_of(program, op):
    made = [(program.by_name[x.op].outputs[x.output].shape, x.layout) for x in op.inputs]
    sides = {"inputs": made, "outputs": [(x.shape, x.layout) for x in op.outputs]}
    return {
        side: tuple(slices(len(shape), layout, program.mesh) for shape, layout in tensors)
        for side, tensors in sides.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_plan_keeps_every_kind_of_pin_on_the_page(visit, run, folder, shell_words, case):
    name, options, first_options, split = CASES[case]
    line = "plan", f"{pinned_jobs.__file__}:{name}", *options.split(), "-o", "pinned.json"
    status, _, errors = run(*line, *first_options.split(), "--report", "pins.html")
    assert status == 0, errors
    assert any(split in op.splits for op in Plan.load("pinned.json").program.ops if op.is_major)
    assert (case == "pipeline") == ("chunked cross-entropy" in str(Plan.load("pinned.json")))
    page, faults = visit(folder / "pins.html"), []
    offers = list(kinds_of_pin(json.loads(page.locator("#data").text_content())))
    assert len(offers) > 15
    for op, at, for_all in offers:
        page.evaluate("hash => (location.hash = hash)", urlencode({"op": op}))
        expect(page.locator("#inspector h3")).to_have_text(op)
        for box in page.get_by_label("Pin all").all():
            box.set_checked(for_all)
        page.locator("#notice").evaluate("notice => notice.replaceChildren()")
        words = shell_words(copy_pin(page, page.locator(".offer").nth(at)))
        status, _, errors = run(*line, *words)
        if status:
            faults.append((words, errors))
            continue
        program = Plan.load("pinned.json").program
        for pin in (
            word for flag, word in zip(words[::2], words[1::2], strict=True) if flag == "--pin"
        ):
            glob, _, text = pin.rpartition("=")
            wanted = ast.literal_eval(text)
            wanted = wanted if isinstance(wanted, dict) else {"inputs": wanted}
            found = [slices_of(program, x) for x in program.ops if fnmatch.fnmatch(x.name, glob)]
            if not found or any(not wanted.items() <= each.items() for each in found):
                faults.append((pin, found))
    assert faults == []
