"""The summary's words for activation checkpointing."""

from dataclasses import replace

import shardwright
from shardwright.report.summary import checkpointing_text, savings
from tests.shardwright.report import job


def test_recompute_time_is_that_of_the_stage_whose_step_is_shown():
    plan = shardwright.plan(job.tied.model(), job.tied.batch, **job.PIPED | {"recompute": "full"})
    (step,) = (line for line in str(plan).splitlines() if line.startswith("Step time"))
    (shown,) = (x.removesuffix(" recompute") for x in step.split(" + ") if "recompute" in x)
    assert f"takes {shown} in the slowest stage" in dict(savings(plan))[checkpointing_text(plan)]


def test_blocks_that_are_checkpointed_unalike_share_one_phrase(lean_plan):
    first = {op.name for op in lean_plan.ops_by_block[lean_plan.blocks[0][0]] if op.is_major}
    ops = (replace(x, recomputed=False) if x.name in first else x for x in lean_plan.program.ops)
    plan = replace(lean_plan, program=replace(lean_plan.program, ops=tuple(ops)))
    text = "activation checkpointing in 3 of 3 blocks (1 keeping all matmuls; 2 in full)"
    assert checkpointing_text(plan) == text
