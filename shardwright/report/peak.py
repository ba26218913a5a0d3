"""Breaks the fullest device's memory peak down by module and by tensor."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from costmodel.layout import local_shape
from costmodel.memory import Memory
from planner.plan.program import PlanData
from shardwright.report.costs import roles
from shardwright.report.details import weight_chain
from shardwright.report.outline import Outline

_MOST_ROWS = 8
_NOTICEABLE, _NEGLIGIBLE = 0.01, 0.001  # of the peak


class PeakRow(NamedTuple):
    """`op` is the index of the op that holds most of it."""

    name: str
    op: int | None
    memory: Memory
    repeats: int = 1
    detail: str = ""


def peak_rows(plan: PlanData, outline: Outline) -> dict[str, list[PeakRow]]:
    """Two tables that each add up to the peak. Empty for a plan whose file has no holders."""
    program, names = plan.program, roles(plan, outline)
    held = defaultdict[int, Memory](Memory)
    for op, memory in program.rationale.holders:
        chain = weight_chain(program, outline.ops[op].name)  # a weight's cast counts as the weight
        held[outline.index[chain[0].name] if chain else op] += memory
    if not held:
        return {}

    def rows(name_of: Mapping[int, str]) -> list[tuple[PeakRow, list[int]]]:
        groups = defaultdict(list)
        for op in sorted(held, key=lambda op: -held[op].total_bytes):
            groups[name_of[op]].append(op)
        return [
            (PeakRow(x, ops[0], _sum(held[op] for op in ops)), ops) for x, ops in groups.items()
        ]

    # Modules are split as deeply as one table has room for.
    paths = {op: names[op].rpartition(":")[0].split(".") for op in held}
    modules: list[PeakRow] = []
    for depth in range(1, max(map(len, paths.values())) + 1):
        cut = {op: ".".join(path[:depth]) for op, path in paths.items()}
        deeper = [row for row, _ in rows(cut)]
        least_bytes = _NOTICEABLE * program.memory.total_bytes
        if modules and sum(row.memory.total_bytes > least_bytes for row in deeper) > _MOST_ROWS:
            break
        modules = deeper
    modules = [_with_own_ops_marked(row, modules) for row in modules]
    tensors = [
        row._replace(repeats=len(ops), detail=_tensor_text(outline, ops[0]))
        for row, ops in rows({op: names[op] for op in held})
    ]
    rest = Memory(*map(operator.sub, program.memory.parts, _sum(held.values()).parts))
    unowned = PeakRow("belongs to no op", None, rest, 1, _unowned_text(plan))
    return {"module": [*_largest(modules), unowned], "tensor": [*_largest(tensors), unowned]}


def _with_own_ops_marked(row: PeakRow, modules: list[PeakRow]) -> PeakRow:
    """A module whose submodules have rows of their own stands for only its own ops."""
    if not row.name:
        return row._replace(name="the model's own ops")
    is_split = any(other.name.startswith(f"{row.name}.") for other in modules)
    return row._replace(name=f"{row.name}, its own ops") if is_split else row


def _sum(memories: Iterable[Memory]) -> Memory:
    return sum(memories, Memory())


def _largest(rows: list[PeakRow]) -> list[PeakRow]:
    rows = sorted(rows, key=lambda row: -row.memory.total_bytes)
    least_bytes = _NEGLIGIBLE * sum(row.memory.total_bytes for row in rows)
    count = min(_MOST_ROWS, sum(row.memory.total_bytes >= least_bytes for row in rows))
    if len(rest := rows[count:]) > 1:
        rows[count:] = [PeakRow(f"{len(rest)} more", None, _sum(row.memory for row in rest))]
    return rows


def _tensor_text(outline: Outline, op: int) -> str:
    """One device's part of the op's first result."""
    mesh, outputs = outline.program.mesh, outline.ops[op].outputs
    return ", ".join(f"{x.dtype} {list(local_shape(x.shape, x.layout, mesh))}" for x in outputs[:1])


def _unowned_text(plan: PlanData) -> str:
    parts = (
        "the allowance for small tensors",
        "gradient buckets, the optimizer's temporaries",
        "messages between stages" * plan.program.is_pipeline,
        "the call's outputs" * bool(plan.outputs and plan.outputs.held_bytes),
    )
    return ", ".join(filter(None, parts))
