"""The planner's entry: runs the search under a time limit and Ctrl-C, and returns the plan."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from costmodel.cluster import Cluster
from planner import collector
from planner.graph.blocks import repeated_blocks
from planner.graph.dag import Graph
from planner.options import Options
from planner.pipeline.chain import cuts_around
from planner.plan.outputs import CallOutputs
from planner.plan.program import PlanData
from planner.plan.rationale import Rationale
from planner.rewrites.abridging import abridge
from planner.rewrites.half_reductions import with_reduce_dtype
from planner.rewrites.offload import pinned_to_host
from planner.rules import has_rule
from planner.search import advice
from planner.search.alternatives import rationale
from planner.search.degrees import check_degrees
from planner.search.floors import SerialStep
from planner.search.search import search
from planner.search.workload import SearchWorkload
from planner.sharding.pins import with_pinned_results
from planner.solver import Deadline
from planner.step.adapt import model_ops

CUT_SHORT = (
    "The search was stopped early, so this is the best plan that it had found, and some "
    "baselines may be missing. Let it finish for a plan that may be faster."
)


@contextlib.contextmanager
def _ended_by_interrupt(deadline: Deadline) -> Iterator[None]:
    """Makes the first Ctrl-C expire `deadline`, unless the caller has a SIGINT handler."""

    def end(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        deadline.expire()

    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@collector.paused()
def make_plan(
    graph: Graph,
    cluster: Cluster,
    options: Options,
    modules: Sequence[str],
    capture_s: float,
    model: str = "",
    *,
    outputs: CallOutputs | None = None,
    eager_causes: Collection[str] = (),
    interruptible: bool = False,
    is_brief: bool = False,
) -> PlanData:
    """Plans a captured graph. If `interruptible`, Ctrl-C ends the search as the time limit does.

    `is_brief` gives the same plan sooner, with no rationale, and errors that name no other cluster.
    """
    started, deadline = time.monotonic(), Deadline(options.time_limit)
    held_bytes = outputs.held_bytes if outputs else 0
    if graph.is_partly_eager:  # each planned module takes the whole batch, and waits for the last
        stages = options.stage_counts(cluster)[0]
        options = dataclasses.replace(options, micro_batches=1, stages=stages)
    graph = with_reduce_dtype(pinned_to_host(graph, options, modules), options.reduce_dtype)
    devices = cluster.devices // options.stage_counts(cluster)[0]
    graph = with_pinned_results(graph, options, devices, modules)
    with _ended_by_interrupt(deadline) if interruptible else contextlib.nullcontext():
        given = graph, cluster, options, modules, deadline
        cuts = cuts_around(graph, options.conventions.layers) if options.conventions else ()
        more: Any = {"baselines": not options.conventions, "cuts": cuts}
        found = search(*given, held_bytes=held_bytes, advises=not is_brief, **more)
    cluster, (analysis, program, reserved_bytes, limit_bytes) = found.cluster, found.plan
    limit_bytes -= reserved_bytes
    warnings = list(advice.warnings(analysis, cluster, program, limit_bytes))
    warnings += [CUT_SHORT] * found.is_cut_short
    warnings += [advice.eager_parts(graph, program, eager_causes)] if eager_causes else []
    reasons = Rationale() if is_brief else rationale(analysis, program, cluster)
    plan = PlanData(
        cluster=cluster,
        mode=options.mode,
        optimizer=options.optimizer,
        alltoall=analysis.alltoall,
        memory_limit_bytes=limit_bytes + held_bytes,
        model_ops=model_ops(graph),
        program=dataclasses.replace(program, rationale=reasons).holding(held_bytes),
        blocks=tuple(tuple(group) for group in repeated_blocks(analysis.graph)),
        baselines=tuple(
            dataclasses.replace(each, peak_memory_bytes=each.peak_memory_bytes + held_bytes)
            for each in found.baselines
        ),
        lower_bound_s=found.lower_bound_s,
        ops_without_rule=tuple(op.name for op in graph.ops if not has_rule(op)),
        warnings=tuple(warnings),
        capture_s=capture_s,
        search_s=time.monotonic() - started,
        precision=options.precision,
        reduce_dtype=options.reduce_dtype,
        model=model,
        outputs=outputs,
        compiled=options.compiles(cluster),
    )
    check_degrees(plan, options)
    return plan


def serial_step(graph: Graph, cluster: Cluster, options: Options) -> SerialStep:
    """The step on one of the cluster's devices. No plan on n of them beats an nth of its time."""
    options = dataclasses.replace(options, compile=options.compiles(cluster), micro_batches=None)
    return SearchWorkload(abridge(graph, {}), options, {}, False).serial(cluster)
