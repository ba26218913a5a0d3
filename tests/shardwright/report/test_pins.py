"""The pins that the report strategies match the ops that they are for, and `plan` keeps them."""

import re

import pytest
import torch
import torch.nn.functional as F
from one_process import Net
from torch import nn

import shardwright
from planner.options import matches
from shardwright.cli.flag_values import parse_pins
from shardwright.report import pins
from shardwright.report.details import Cards
from shardwright.report.explain import explain
from tests.shardwright.report import job


@pytest.mark.parametrize(
    "numbers", [range(24), range(1, 24), [0, 11], range(9, 21)], ids=["all", "most", "two", "run"]
)
def test_globs_match_the_chosen_blocks_and_no_other(numbers):
    names = [f"a[0].{n}.{part}:mm#1" for n in range(24) for part in ("up", "inner.up")]
    names = names[::2] if len(numbers) == 24 else names
    wanted = [f"a[0].{n}.up:mm#1" for n in numbers]
    globs = pins.patterns(wanted, names)
    assert [name for name in names if any(matches(name, glob) for glob in globs)] == wanted
    assert len(globs) <= 3


@pytest.mark.parametrize("name", [" a:b", "a*:b", "a?[x]:b", "a=b:c", "a\n\x1b[2J:b", "é':b"])
def test_any_name_survives_the_shell_and_the_flag(shell_words, name):
    flag = pins.flag(pins.pattern(name), "((2,),)")
    ((glob, strategy),) = parse_pins(shell_words(flag)[1:]).items()
    assert flag.isprintable() and strategy == ((2,),)
    assert matches(name, glob) and not matches("abx:b", glob)


def test_an_added_op_has_no_pin_and_a_micro_batchs_twin_has_its_originals(lean_plan, shell_words):
    for name in ":micro.rows#1", "blocks.0.0:cast#1":
        text = explain(lean_plan, name)
        assert "--pin" not in text and "the planner added this op" in text
    flags = re.findall("--pin .*", explain(lean_plan, ":flatten#2.1"))
    wanted = parse_pins(shell_words(flags[-1])[1:])
    pinned = shardwright.plan(job.Lean(), job.lean.batch, pins=wanted, **job.LEAN)
    assert wanted.keys() == {":flatten#2"} and len(flags) > 1
    assert re.findall("--pin .*", explain(pinned, ":flatten#2.1"))[0] == flags[-1]


def test_a_view_that_the_chunked_loss_moved_has_no_pin():
    """Pinned, it would be a view of the logits again, whose odd width nothing divides."""
    head = nn.Linear(8, 50257)
    model = Net(lambda net, x, y: F.cross_entropy(net.head(x).flatten(0, 1), y), head=head)
    batch = torch.empty(8, 8192, 8), torch.zeros(65536, dtype=torch.long)
    plan = shardwright.plan(model, batch, cluster="2xH100", mode="data", micro_batches=1)
    assert "chunked cross-entropy" in str(plan) and "--pin" not in explain(plan, ":flatten#1")


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4)

    def forward(self, ids):
        rows = self.table(ids)
        return (rows @ rows.t()).sum()


def test_plan_keeps_every_pin_on_offer():
    def plan(**options):
        return shardwright.plan(Lookup(), torch.arange(6), cluster="2xcpu", **options).program

    program, kept, refusals = plan(), 0, set()
    for index in range(len(program.ops)):
        for row in Cards(program).of(index).strategies:
            refusals.add(row.refusal)
            if row.pin:
                pinned = plan(pins=parse_pins([f"{program.ops[index].name}={row.pin}"]))
                assert Cards(pinned).of(index).strategies[0].strategy == row.strategy
                kept += 1
    assert kept >= 15 and "2 doesn't divide 7" in refusals
