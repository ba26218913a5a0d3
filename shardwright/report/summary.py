"""The summary that `plan` prints: the parallelism, its speed, the baselines and the strategies."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from costmodel.cluster import ASSUMED, CALIBRATED, FITTED, LINKS_CALIBRATED
from costmodel.collectives import ALL_GATHER, KINDS
from costmodel.layout import slices
from costmodel.memory import FUSED_ADAMW
from costmodel.units import format_bytes, format_seconds
from planner.graph.kinds import CHUNKED_LOSS, FP8_LINEAR, PARAMETER, RESHARD
from planner.options import AUTO, BF16, FP8, FSDP
from planner.plan.outputs import CallOutputs
from planner.plan.parallelism import parallel_form
from planner.plan.program import (
    ACCUMULATED,
    BACKWARD,
    BUBBLE,
    COPIES,
    FORWARD,
    HOST_COPIES,
    KEPT,
    OPTIMIZER,
    RECOMPUTE,
    RESHARD_AFTER_FORWARD,
    ROUTING,
    Baseline,
    PlanData,
    PlannedOp,
    Program,
)
from planner.plan.throughput import StepWork
from planner.plan.time_range import step_time_range_s
from planner.plan.words import (
    Row,
    count_calls,
    count_text,
    counted,
    grid_text,
    memory_text,
    mesh_text,
    percent,
    printable,
    rate_text,
    some,
    splits_text,
    table,
    tuple_text,
)
from shardwright.report.attention import attention_savings
from shardwright.report.details import strategy_of
from shardwright.report.experts import expert_lines
from shardwright.report.pipeline import schedule_text, stage_table

_MATMULS = "all matmuls"
_MOST_ROWS = 24
_MOST_STAGES = 8
_NAME_WIDTH = 44
_BASES = {
    CALIBRATED: "the cluster was calibrated",
    LINKS_CALIBRATED: "the cluster's links were calibrated, and its devices were not",
    FITTED: "the cluster is not calibrated; its preset is fitted to others' times",
    ASSUMED: "the cluster is not calibrated; its speeds are assumed",
}
_EXPOSED = "in exposed collectives"
_TIME_PARTS = {
    ROUTING: "routing",
    FORWARD: "forward",
    BACKWARD: "backward",
    RECOMPUTE: "recompute",
    OPTIMIZER: "optimizer",
    COPIES: "in copies",
    HOST_COPIES: "in copies",
    "": _EXPOSED,
    BUBBLE: "in bubbles",
}
_ZERO_STAGES = {
    ACCUMULATED: (
        "ZeRO-1",
        "Optimizer state is sharded. Weights are gathered once a step, and gradients are "
        "reduce-scattered after the last micro-batch.",
    ),
    KEPT: (
        "ZeRO-2",
        "Optimizer state and gradients are sharded. Weights are gathered once a step, and "
        "gradients are reduce-scattered in every micro-batch.",
    ),
    RESHARD_AFTER_FORWARD: (
        "ZeRO-3 (reshard after forward)",
        "Optimizer state, gradients and weights are sharded. A gathered weight is freed after use, "
        "and gathered again if backward needs it.",
    ),
}


def figures(plan: PlanData) -> dict[str, Any]:
    """The plan's figures under the keys of `Plan.summary()` and `plan --json`."""
    program = plan.program
    counts = sum((stage.call_counts() for stage in program.stages), Counter[str]())
    work = StepWork.of(plan)
    return {
        "parallelism": parallel_form(plan).degrees._asdict(),
        "parameters": work.parameters,
        "precision": work.precision,
        "compiled": plan.compiled,
        "samples_per_s": work.samples_per_s(program.time_s),
        "tokens_per_s": work.tokens_per_s(program.time_s),
        "mfu": work.mfu(program.time_s),
        "mesh": list(program.mesh),
        "stages": program.stage_count,
        "micro_batches": program.micro_batches,
        "step_time_s": program.time_s,
        "step_time_range_s": list(step_time_range_s(program, plan.cluster)),
        "peak_memory_bytes": program.memory.total_bytes,
        "communicator_bytes": plan.communicator_bytes,
        "lower_bound_s": plan.lower_bound_s,
        "collectives": {kind: counts[kind] for kind in KINDS},
        "baselines": {
            baseline.style: {
                "step_time_s": baseline.step_time_s,
                "peak_memory_bytes": baseline.peak_memory_bytes,
                "fits": baseline.fits,
            }
            for baseline in plan.baselines
        },
        "ops_without_rule": list(plan.ops_without_rule),
        "capture_s": plan.capture_s,
        "search_s": plan.search_s,
    }


def range_text(plan: PlanData) -> str:
    low, high = map(format_seconds, step_time_range_s(plan.program, plan.cluster))
    return f"{low} to {high} in nine runs of ten ({_BASES[plan.cluster.basis]})"


def opening(plan: PlanData) -> dict[str, str]:
    """The lines with which every view of a plan opens, by their labels."""
    work, program = StepWork.of(plan), plan.program
    stage = f" in stage {program.fullest}" * program.is_pipeline
    lines = {
        "Model": model_text(plan, work),
        "Parallelism": parallelism_text(plan),
        "Predicted speed": speed_text(plan, work),
        "Predicted step": f"{format_seconds(program.time_s)}; {range_text(plan)}",
        "Predicted memory": f"{format_bytes(program.memory.total_bytes)} of "
        f"{format_bytes(plan.memory_limit_bytes)} a {_device_noun(plan)}{stage}",
        "Predicted gain": gain_text(plan),
    }
    return {label: printable(text) for label, text in lines.items() if text}


def model_text(plan: PlanData, work: StepWork) -> str:
    """As in `Llama, 8.03B parameters, batch 32 × 8192 tokens, bf16, compiled`."""
    trained = count_text(work.trained_parameters)
    parts = (
        plan.model,
        f"{count_text(work.parameters)} parameters"
        + f" ({trained} trained)" * (trained != count_text(work.parameters)),
        f"batch {work.samples}" * bool(work.samples)
        + f" × {work.length} tokens" * bool(work.length),
        work.precision,
        "compiled" * plan.compiled,
    )
    return ", ".join(filter(None, parts))


def parallelism_text(plan: PlanData) -> str:
    """As in `HSDP 4 × 128, no activation checkpointing, no gradient accumulation`."""
    program, count = plan.program, plan.program.micro_batches
    batches = f"{count} micro-batch{'es' * (count > 1)}"
    if program.is_pipeline:
        batches += f" in {schedule_text(program)}"
    else:
        batches = f"gradient accumulation over {batches}" if count > 1 else ""
    parts = (
        str(parallel_form(plan)),
        checkpointing_text(plan) or "no activation checkpointing",
        "CPU offload" * bool(program.host_bytes),
        batches or "no gradient accumulation",
    )
    return ", ".join(filter(None, parts))


def speed_text(plan: PlanData, work: StepWork) -> str:
    """As in `9,810 tokens/s a GPU, 157,000 in all, MFU 51%`. Without tokens, in samples."""
    step_s, devices = plan.step_time_s, plan.cluster.devices
    parts = []
    if rate := work.tokens_per_s(step_s) or work.samples_per_s(step_s):
        unit = "tokens/s" if work.tokens else "samples/s"
        parts.append(f"{rate_text(rate / devices)} {unit} a {_device_noun(plan)}")
        parts += [f"{rate_text(rate)} in all"] * (devices > 1)
    if (mfu := work.mfu(step_s)) is not None:
        parts.append(f"MFU {percent(mfu)}")
    return ", ".join(parts)


def gain_text(plan: PlanData) -> str:
    """The plan's speed over FSDP's and the best baseline's. Empty if it has no baselines."""
    fitting = sorted((x for x in plan.baselines if x.fits), key=lambda x: x.step_time_s)
    if not fitting:
        return "no baseline fits in memory" * bool(plan.baselines)
    best, fsdp = fitting[0], next((x for x in plan.baselines if x.style == FSDP), None)

    def gain(baseline: Baseline) -> str:
        return f"{baseline.step_time_s / plan.step_time_s:.2f}x the speed of"

    if fsdp and fsdp.fits and fsdp.step_time_s == best.step_time_s:
        return f"{gain(fsdp)} FSDP, which is the best baseline"
    over_best = f"{gain(best)} the best baseline ({best.style})"
    if fsdp is None:
        return over_best
    return f"{gain(fsdp)} FSDP, {over_best}" if fsdp.fits else f"{over_best}; FSDP doesn't fit"


def _device_noun(plan: PlanData) -> str:
    return "GPU" if plan.cluster.device.kind == "cuda" else "rank"


def summary_text(plan: PlanData) -> str:
    program = plan.program
    grid = f"mesh {mesh_text(program.mesh)}"
    if program.is_pipeline:
        grid = f"{len(program.stages)} stages ({schedule_text(program)}), each on {grid}"
    roles = ", ".join(parallel_form(plan).roles)
    lines = [
        f"Plan for {plan.cluster.name}" + f", mode {plan.mode}" * (plan.mode != AUTO),
        *table([(f"{label}:", text) for label, text in opening(plan).items()]),
        "",
        f"Devices: {grid}" + f" ({roles})" * (len(program.mesh) > 1),
        *_time_lines(program),
        f"Memory at the peak: {memory_text(program.memory)}",
        *(f"Beside that: {text}" for text in [_communicators_text(plan)] if text),
        *(f"Saves memory by: {text}" for text in [savings_text(plan)] if text),
        *(text for text in [outputs_text(plan)] if text),
        *(f"Experts: {text}" for text in expert_lines(plan)),
        "",
        *table(baseline_rows(plan)),
        "",
        *([*table(stage_table(plan, _MOST_STAGES)), ""] if program.is_pipeline else []),
        *table(strategy_rows(plan)),
        "",
    ]
    if names := plan.ops_without_rule:
        lines.append(f"Note: with no rule, these ops are replicated: {some(names, 3)}.")
    if plan.optimizer.startswith(FUSED_ADAMW) and plan.cluster.device.kind == "cuda":
        lines.append("Note: priced for AdamW(fused=True), as in train. torch's default needs more.")
    lines += [f"Note: {warning}" for warning in plan.warnings]
    capture, search = format_seconds(plan.capture_s), format_seconds(plan.search_s)
    lines.append(f"Measured: capture {capture}, search {search}")
    return "\n".join(map(printable, lines))


def outputs_text(plan: PlanData) -> str:
    """What a call of the model returns beside its loss. Empty if it returns nothing else."""
    outputs, sentences = plan.outputs or CallOutputs(), []
    if outputs.kept:
        size = format_bytes(outputs.held_bytes)
        sentences.append(
            f"Outputs, whole on every rank: {some(outputs.kept)} ({size} of the peak)."
        )
    if outputs.left_out:
        sentences.append(f"Left out: {some(outputs.left_out)}, unless outputs= names it.")
    return " ".join(sentences)


def _communicators_text(plan: PlanData) -> str:
    if not plan.communicator_bytes:
        return ""
    every = plan.program.communicators
    exchanging = sum(each.all_to_all for each in every)
    return (
        f"{format_bytes(plan.communicator_bytes)} for {counted(len(every), 'NCCL communicator')}"
        + f", {exchanging} with all-to-all" * bool(exchanging)
    )


def _time_lines(program: Program) -> Iterator[str]:
    """The slowest stage's step in parts that add up to it, and its collectives."""
    stage, parts_s = program.stages[program.slowest], dict.fromkeys(_TIME_PARTS.values(), 0.0)
    for event in stage.events:
        parts_s[_EXPOSED if event.collective else _TIME_PARTS[event.part]] += event.time_s
    where = f" of stage {program.slowest}, the slowest" * program.is_pipeline
    parts = (f"{format_seconds(time_s)} {part}" for part, time_s in parts_s.items() if time_s)
    yield f"Step time{where}: {' + '.join(parts)}"
    if calls := count_calls(stage.collectives()):
        exposed_s, hidden_s = parts_s[_EXPOSED], stage.hidden_s
        total, exposed, hidden = map(format_seconds, (exposed_s + hidden_s, exposed_s, hidden_s))
        shares = f"{exposed} exposed + {hidden} overlapped" if hidden_s else "all exposed"
        yield f"Collectives: {total} in total, {shares} ({calls})"


def savings(plan: PlanData) -> Iterator[tuple[str, str]]:
    """The memory options that the plan uses, each with a sentence that explains it."""
    program = plan.program
    events = program.stages[program.slowest].events
    where = " in the slowest stage" * program.is_pipeline
    if plan.precision in (BF16, FP8):
        yield (
            "bf16 mixed precision",
            "Matmuls run in bf16. Master weights, gradients and optimizer state are float32.",
        )
    if count := sum(op.kind == FP8_LINEAR for op in program.ops):
        yield (
            f"fp8 in {counted(count, 'linear')}",
            "Their operands are scaled and cast to 8 bits, forward and backward. It saves time.",
        )
    if plan.reduce_dtype == BF16 and plan.precision in (BF16, FP8):
        yield "gradients reduced in bf16", "They are summed over devices at half the width."
    if any(op.kind == CHUNKED_LOSS for op in program.ops):
        yield (
            "chunked cross-entropy",
            "The output projection and its loss take a chunk of tokens at a time, so the logits "
            "are never whole.",
        )
    yield from attention_savings(program)
    if program.micro_batches > 1:
        yield (
            f"gradient accumulation over {program.micro_batches} micro-batches",
            "Parts of the batch run one after another, and their gradients add up.",
        )
    if time_s := max(sum(x.time_s for x in s.events if x.phase == ROUTING) for s in program.stages):
        yield (
            f"a routing pass before them ({format_seconds(time_s)})",
            "A first forward with no gradient finds the sums over the global batch that each "
            "micro-batch needs, such as a load-balancing loss's token counts.",
        )
    if what := checkpointing_text(plan):
        time = format_seconds(sum(x.time_s for x in events if x.part == RECOMPUTE))
        yield what, f"Activations are freed after forward. Recomputing them takes {time}{where}."
    if hosted := [op for op in program.ops if op.on_host]:
        modules = list(dict.fromkeys(printable(op.module or op.name) for op in hosted))
        time = format_seconds(sum(op.transfer_s for op in hosted))
        yield (
            f"CPU offload of {some(modules, 1)} ({format_bytes(program.host_bytes)} a rank)",
            f"Weights, optimizer state and compute stay on the CPU. Copies take {time}.",
        )
    if stored := [op for op in program.ops if op.is_offloaded]:
        copies, update = (
            format_seconds(sum(times_s) / program.stage_count)
            for times_s in zip(*((op.transfer_s, op.optimizer_s) for op in stored), strict=True)
        )
        size = format_bytes(program.host_bytes)
        yield (
            f"CPU offload of weights and optimizer state ({size} a rank)",
            f"Each step copies the weights to the device and their gradients back, in {copies}. "
            f"The optimizer runs on the CPU, in {update}.",
        )
    if chunked := [x for op in program.ops for x in op.reshards if x.chunks > 1]:
        hidden_s = sum(call.hidden_s for each in chunked for call in each.collectives())
        yield (
            f"async tensor parallelism for {counted(len(chunked), 'matmul')}",
            "Each runs in chunks, beside the reduction of the chunk before. That overlaps "
            f"{format_seconds(hidden_s / program.stage_count)}.",
        )
    weights, activations = gathered_tensors(program)
    for policy, (stage, meaning) in _ZERO_STAGES.items():
        if weights[policy]:
            yield f"{stage} for {counted(weights[policy], 'weight')}", meaning
    if count := activations[RESHARD_AFTER_FORWARD]:
        yield (
            f"reshard after forward for {counted(count, 'activation')}",
            "Only shards are saved for backward, which gathers them again.",
        )


def gathered_tensors(program: Program) -> tuple[Counter[str], Counter[str]]:
    """How many weights, and how many activations, are all-gathered under each policy."""
    weights: set[str] = set()  # parameters, and what is computed from them alone, such as casts
    gathered = set()
    for op in program.ops:
        sources = [edge.op for edge in op.inputs]
        if op.kind == PARAMETER or (sources and weights.issuperset(sources)):
            weights.add(op.name)
        for name, edge in zip(sources + [op.name] * len(op.outputs), op.edges, strict=True):
            is_gathered = any(reshard.kind == ALL_GATHER for reshard in edge.reshards)
            if is_gathered and (name in weights or program.repeats(edge)):
                gathered.add((name, edge.policy))
    return (
        Counter(policy for name, policy in gathered if name in weights),
        Counter(policy for name, policy in gathered if name not in weights),
    )


def savings_text(plan: PlanData) -> str:
    return "; ".join(what for what, _ in savings(plan))


def checkpointing_text(plan: PlanData) -> str:
    """Where the plan uses activation checkpointing. Empty if it doesn't."""
    blocks = [ops for path, ops in plan.ops_by_block.items() if path]
    if kept := Counter(_kept_by(ops) for ops in blocks if any(op.recomputed for op in ops)):
        text = f"activation checkpointing in {kept.total()} of {sum(map(len, plan.blocks))} blocks"
        if len(kept) > 1:
            kinds = (f"{n} {f'keeping {what}' if what else 'in full'}" for what, n in kept.items())
            return f"{'selective ' * all(kept)}{text} ({'; '.join(kinds)})"
        (what,) = kept
        return (
            "selective " * bool(what) + text + f" (keeping {what})" * (what not in ("", _MATMULS))
        )
    count = sum(op.recomputed for op in plan.program.ops)
    return f"activation checkpointing of {counted(count, 'op')}" if count else ""


def checkpointing_mark(ops: Sequence[PlannedOp]) -> str:
    """A block's tag. Selective checkpointing saves matmuls' results and recomputes the rest."""
    if not any(op.recomputed for op in ops):
        return ""
    if not (kept := _kept_by(ops)):
        return "checkpointed"
    return "selectively checkpointed" + f" (keeping {kept})" * (kept != _MATMULS)


def _kept_by(ops: Sequence[PlannedOp]) -> str:
    """The matmuls and the like whose results a checkpointed block keeps, apart from its own."""
    majors = [op for op in ops if op.is_major]
    if majors and not any(op.recomputed for op in majors):
        return _MATMULS
    read_again = {edge.op for op in ops if op.recomputed or not op.forward_s for edge in op.inputs}
    kept = [op for op in majors[:-1] if not op.recomputed and op.name in read_again]
    names = ["attention" if "attention" in op.kind else op.module.rpartition(".")[2] for op in kept]
    return printable(", ".join(dict.fromkeys(filter(None, names))))


def baseline_rows(plan: PlanData) -> list[Row]:
    """A table of the plan and each baseline, with their mesh, step time and peak memory."""
    program = plan.program
    own = format_seconds(program.time_s), format_bytes(program.memory.total_bytes)
    rows: list[Row] = [
        ("predicted", "mesh", "step", "memory"),
        ("this plan", grid_text(program.stage_count, program.mesh), *own),
    ]
    for each in plan.baselines:
        ratio = f"{each.step_time_s / program.time_s:.2f}x the time" if each.fits else "doesn't fit"
        cells = format_seconds(each.step_time_s), format_bytes(each.peak_memory_bytes), ratio
        rows.append((each.style, grid_text(each.stages, each.mesh), *cells))
    return rows


def strategy_rows(plan: PlanData) -> list[Row]:
    """A table of the major ops' strategies. Blocks that are sharded alike are listed once."""
    program = plan.program
    kind_of = {path: kind for kind, paths in enumerate(plan.blocks) for path in paths}
    members = plan.ops_by_block
    outside = members.pop("", [])

    alike: defaultdict[tuple[int, str, tuple[Row, ...]], list[str]] = defaultdict(list)
    for path, ops in members.items():
        block = tuple(_op_rows(program, ops, path))
        alike[kind_of[path], checkpointing_mark(ops), block].append(path)
    rows: list[Row] = []
    for (_, mark, block), paths in alike.items():
        calls = count_calls(call for op in members[paths[-1]] for call in op.collectives())
        name = f"{paths[0].rpartition('.')[0]}.*".lstrip(".") if len(paths) > 1 else paths[0]
        heading = f"{name} x{len(paths)}", mark, calls and f"each with {calls}"
        rows += [(", ".join(filter(None, heading)),), *block]
    if rest := list(_op_rows(program, outside, "")):
        rows += [("the rest",)] * bool(rows) + rest
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [
            (f"... and {len(rows) - _MOST_ROWS} more lines; `shardwright explain` has every op",)
        ]
    return [("op", "split by", "slices of each input", "weight stored"), *rows]


def _op_rows(program: Program, ops: Sequence[PlannedOp], path: str) -> Iterator[Row]:
    """A row for each major op and pinned reshard; a long run of equal ones becomes one row."""
    major = [op for op in ops if op.is_major or RESHARD in op.name]
    major = major or [op for op in ops if op.inputs and op.outputs]
    for cells, group in itertools.groupby(major, lambda op: _cells(program, op)):
        names = [op.name.removeprefix(path).lstrip(".") for op in group]
        for name in names if len(names) < 4 else [f"{names[0]} and {len(names) - 1} more"]:
            short = name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]
            yield f"  {short}", *cells


def _cells(program: Program, op: PlannedOp) -> tuple[str, str, str]:
    """What each axis splits, the slices of each input, and how its weight matrix is stored."""
    stored = ""
    for edge in op.inputs:
        producer = program.by_name[edge.op]
        if producer.kind == "to":  # a weight in mixed precision
            producer = program.by_name[producer.inputs[0].op]
        tensor = producer.outputs[0]
        if producer.kind == PARAMETER and len(tensor.shape) > 1 and not stored:
            counts = slices(len(tensor.shape), tensor.layout, program.mesh)
            stored = "replicated" if math.prod(counts) == 1 else tuple_text(counts)
    return splits_text(op.splits), strategy_of(program, op), stored
