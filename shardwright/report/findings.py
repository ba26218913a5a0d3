"""The report's warnings: ops without a rule, splits that don't divide, tight memory and more."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from costmodel.units import format_bytes, format_seconds
from planner.plan.program import PlanData
from planner.plan.rationale import Obstacle
from planner.plan.words import counted, percent, printable
from shardwright.report.details import work_s
from shardwright.report.outline import Outline
from shardwright.report.overview import TIE, best_baseline

_TIGHT_MEMORY = 0.95
_NOTICEABLE_WASTE = 0.05
_LARGE_BUBBLES = 0.25
_MOST_NAMES = 3


class Finding(NamedTuple):
    title: str
    text: str
    ops: tuple[int, ...] = ()


def findings(plan: PlanData, outline: Outline) -> list[Finding]:
    found = [*_about_the_plan(plan), *_without_rule(plan, outline), *_repeated_work(plan)]
    by_size = defaultdict(list)
    for obstacle in plan.program.rationale.obstacles:
        if not _is_overcome(plan, obstacle):
            by_size[obstacle.split, obstacle.size, obstacle.ops].append(obstacle)
    return found + [_blocked(plan, obstacles) for obstacles in by_size.values()]


def named_ops(outline: Outline, ops: tuple[int, ...]) -> tuple[list[tuple[int, str]], int]:
    """An index and a name for the first few groups of identical ops, and how many ops are left."""
    shown = outline.grouped(ops)[:_MOST_NAMES]
    return [(group[0], outline.name(group)) for group in shown], len(ops) - sum(map(len, shown))


def _about_the_plan(plan: PlanData) -> Iterator[Finding]:
    for warning in plan.warnings:
        title, _, text = printable(warning).partition(". ")
        yield Finding(title.removesuffix("."), text)
    best = best_baseline(plan)
    if best and best.step_time_s < plan.step_time_s * (1 - TIE):
        yield Finding(
            f"{best.style} is predicted to be faster",
            f"It takes {format_seconds(best.step_time_s)} a step. A pin or a fixed option, such "
            "as the mode or the stages, kept the search from it.",
        )
    program = plan.program
    if program.is_pipeline:
        idle = program.stages[program.slowest].bubble_s / program.time_s
        if idle > _LARGE_BUBBLES:
            yield Finding(
                f"The pipeline bubble is {percent(idle)} of the step, even in the slowest stage",
                "The pipeline takes that long to fill and drain. More micro-batches shorten it, "
                "and a larger batch allows more.",
            )
    free_bytes = plan.memory_limit_bytes - plan.program.memory.total_bytes
    if free_bytes < (1 - _TIGHT_MEMORY) * plan.memory_limit_bytes:
        yield Finding(
            f"Memory is within {format_bytes(free_bytes)} of the limit",
            "The figure is a prediction. For more room, plan with a lower --memory.",
        )


def _without_rule(plan: PlanData, outline: Outline) -> Iterator[Finding]:
    by_kind = defaultdict(list)
    for name in plan.ops_without_rule:
        if name in outline.index:
            by_kind[outline.ops[outline.index[name]].kind].append(outline.index[name])
    for kind, ops in by_kind.items():
        time_s = outline.time_of(ops).step_s
        yield Finding(
            f"{printable(kind)} has no rule, so it is replicated",
            f"Every device does all of it: {counted(len(ops), 'op')}, {format_seconds(time_s)} a "
            "step. shardwright.add_rule gives it one.",
            tuple(ops),
        )


def _repeated_work(plan: PlanData) -> Iterator[Finding]:
    """Warns if replicated matmuls and the like waste a noticeable share of the step."""
    program, wasted_s = plan.program, {}
    for index, op in enumerate(program.ops):
        pairs = zip(op.splits, program.mesh, strict=True)
        repeats = math.prod(size for word, size in pairs if word == "whole")
        if op.is_major and repeats > 1:
            wasted_s[index] = work_s(op) * (1 - 1 / repeats) / program.stage_count
    if sum(wasted_s.values()) > _NOTICEABLE_WASTE * program.time_s:
        share = sum(wasted_s.values()) / program.time_s
        yield Finding(
            f"{percent(share)} of the step repeats work that other devices do",
            "These ops are replicated along a mesh axis. Try a larger batch or fewer devices.",
            tuple(sorted(wasted_s, key=lambda index: -wasted_s[index])),
        )


def _is_overcome(plan: PlanData, obstacle: Obstacle) -> bool:
    """Whether the plan gets round having too few KV heads, by splitting query heads too."""
    splits = (plan.program.ops[op].splits for op in obstacle.ops)
    return obstacle.split == "head" and any("query head" in words for words in splits)


def _blocked(plan: PlanData, obstacles: list[Obstacle]) -> Finding:
    split, size = obstacles[0].split, obstacles[0].size
    ways = " or ".join(str(obstacle.parts) for obstacle in obstacles)
    batch = "micro-batch" if plan.program.micro_batches > 1 else "batch"
    what = f"A {batch} of {size}" if split == "batch" else counted(size, split)
    return Finding(
        f"{what} can't be split {ways} ways",
        f"That kept the search from splitting these ops by {split} on {ways} devices.",
        obstacles[0].ops,
    )
