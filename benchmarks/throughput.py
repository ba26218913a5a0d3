"""Sets our predicted tokens a second beside the best published ones, and says what each
optimisation adds: how much longer the step is predicted to take if the search must do without it.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.measured import Row, read_rows
from costmodel.errors import ShardwrightError
from planner.graph.kinds import CHUNKED_LOSS, MASKED_ATTENTION
from planner.options import FULL, NONE, ONE_F_ONE_B, SELECTIVE
from planner.plan.parallelism import parallel_form
from planner.plan.program import PlanData
from planner.rewrites import masks
from shardwright.commands.request import Request
from shardwright.report.summary import savings_text

GPU, PER_NODE = "H100", 8
# By the model's name in the file: the GPUs, and the share of the published figure to reach.
TARGETS = {
    "Llama-3-8B": (8, 0.8),
    "Llama-3-70B": (64, 0.8),
    "Llama-3-405B": (512, 0.8),
    "Qwen3-30B-A3B": (8, 0.65),
    "gpt-oss-20b": (8, 0.65),
}


class Change(NamedTuple):
    """Options to search with, and for an optimisation that has no option, what to patch."""

    applies: Callable[[PlanData], object]
    options: Mapping[str, Any] = {}
    patches: Mapping[str, Any] = {}


def _has(kind: str) -> Callable[[PlanData], bool]:
    return lambda plan: any(op.kind == kind for op in plan.program.ops)


def _with_dense_masks(*given: Any, real: Any = masks._pattern) -> masks.Pattern:
    found: masks.Pattern = real(*given)
    is_fused = found.form is masks.Form.FORMULA
    return dataclasses.replace(found, form=masks.Form.DENSE) if is_fused else found


_NO_ASYNC_TP = {
    f"planner.{module}.can_overlap": lambda *_: False
    for module in ("sharding.paths", "search.problem")
}
WITHOUT = {
    "compiling": Change(lambda plan: plan.compiled, {"compile": False}),
    "chunked loss": Change(
        _has(CHUNKED_LOSS), patches={"planner.capture.example.worth_chunking": lambda *_: {}}
    ),
    "attention with no dense mask": Change(
        _has(MASKED_ATTENTION), patches={"planner.rewrites.masks._pattern": _with_dense_masks}
    ),
    "interleaving": Change(lambda plan: plan.program.virtual_stages > 1, {"schedule": ONE_F_ONE_B}),
    "op-by-op checkpointing": Change(
        lambda plan: "(keeping" in savings_text(plan),
        patches={"planner.search.workload.levels": lambda *_: (NONE, SELECTIVE, FULL)},
    ),
    "async tensor parallelism": Change(
        lambda plan: any(x.chunks > 1 for op in plan.program.ops for x in op.reshards),
        patches=_NO_ASYNC_TP,
    ),
    "overlapped experts": Change(
        lambda plan: any(x.hidden_s for op in plan.program.ops for x in op.exchanges),
        patches={"planner.sharding.routing._MOST_CHUNKS": 1},
    ),
    "offload": Change(lambda plan: plan.program.host_bytes, {"offload": False}),
}
# These change the numbers, so no default has them.
WITH = {
    "reduce_dtype bf16": Change(bool, {"reduce_dtype": "bf16"}),
    "precision fp8": Change(bool, {"precision": "fp8"}),
}
_CHANGES = {"": Change(bool), **WITHOUT, **WITH}


class Outcome(NamedTuple):
    time_s: float  # inf if nothing fits
    text: str
    changes: list[str]  # those that apply to the plan
    tokens_per_s: float = 0.0
    mfu: float = 0.0


def best_row(rows: Sequence[Row], model: str) -> Row:
    wanted = model, GPU, str(TARGETS[model][0]), "bf16"
    alike = [x for x in rows if tuple(map(x.text, ("model", "gpu", "gpus", "precision"))) == wanted]
    if not alike:
        raise SystemExit(f"the file has no row for {', '.join(wanted)}")
    return max(alike, key=lambda row: row.number("tokens_per_s_per_gpu"))


def searched(folder: Path, row: Row, name: str) -> Outcome:
    change, cluster = _CHANGES[name], f"{row.count('gpus') // PER_NODE}x{PER_NODE}x{GPU}"
    sizes = {"batch": row.count("global_batch"), "seq": row.count("seq_len")}
    options = {"cluster": cluster, "precision": "bf16", **change.options}
    request = Request(f"hf:{folder}", sizes, options)
    with contextlib.ExitStack() as stack:
        for target, value in change.patches.items():
            stack.enter_context(mock.patch(target, value))
        try:
            plan = request.load(request.cluster()).plan(outputs=False)
        except ShardwrightError as error:
            return Outcome(float("inf"), str(error), [])
    summary, text = plan.summary(), f"{parallel_form(plan)}; {savings_text(plan)}"
    changes = [x for x in (*WITHOUT, *WITH) if _CHANGES[x].applies(plan)]
    return Outcome(plan.step_time_s, text, changes, summary["tokens_per_s"], summary["mfu"])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    parser.add_argument("published", type=Path, help="best_published.csv")
    parser.add_argument("configs", type=Path, help="has a folder for each model, in lower case")
    parser.add_argument("models", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--no-shares", action="store_true", help="one search for each model")
    given = parser.parse_args(arguments)
    if unknown := set(given.models) - TARGETS.keys():
        parser.error(f"there is no model {min(unknown)}. Choose from {', '.join(TARGETS)}")
    rows, verdicts = read_rows(given.published), []
    print(f"Predicted in bf16 on {GPU}s, in tokens a second for each GPU")
    # Each search has a process of its own, as a patch would poison the planner's caches.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for model in given.models or TARGETS:
            row, (gpus, target) = best_row(rows, model), TARGETS[model]
            case = given.configs / model.lower(), row
            own = pool.apply(searched, (*case, ""))
            rate = own.tokens_per_s / gpus
            published = row.number("tokens_per_s_per_gpu")
            verdicts.append(rate >= target * published)
            print(
                f"{'ok  ' if verdicts[-1] else 'MISS'} {model} on {gpus}: {rate:,.0f} of "
                f"{published:,.0f} published, {rate / published:.2f}  target {target}\n"
                f"     step {own.time_s:.2f} s, MFU {own.mfu:.0%}, on {own.text}",
                flush=True,
            )
            names = [] if given.no_shares else own.changes
            others = pool.starmap(searched, [(*case, name) for name in names], chunksize=1)
            for name, other in zip(names, others, strict=True):
                change = other.time_s / own.time_s - 1
                effect = f"{change:+.1%} time" if other.changes else other.text.partition("\n")[0]
                print(f"     {'with' if name in WITH else 'without'} {name}: {effect}", flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} targets are met")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
