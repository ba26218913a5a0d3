"""The process groups that a step's instructions use on the device. Each is an NCCL communicator."""

from collections.abc import Iterator, Sequence

from costmodel.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL
from costmodel.communicators import Communicator
from costmodel.layout import REPLICATE, Axes, Shape, axes_with
from costmodel.pipeline import Pipeline
from costmodel.redistribution import LOCAL_KINDS
from planner.graph.dag import Op
from planner.graph.kinds import PARAMETER
from planner.rules import factors_of, needs_whole_gradient
from planner.sharding.routing import routed_axes
from planner.sharding.strategies import Strategy
from planner.step.buckets import replica_axes
from planner.step.instructions import Step, SumGradient
from planner.step.routing_pass import routing_pass


def communicators(steps: Sequence[Step], uncut: Pipeline | None = None) -> tuple[Communicator, ...]:
    """Those of any rank, in one order for all. `uncut` is what one step is to be cut into."""
    stages, mesh = (uncut or steps[0].stage.pipeline).stages, steps[0].stage.assignment.mesh.shape
    everywhere = tuple(axis for axis, size in enumerate(mesh) if size > 1)
    if stages == 1 and not everywhere:
        return ()
    found: dict[tuple[Axes, bool], bool] = {}  # whether any all-to-all runs on each
    traffic = {each for step in steps for each in _traffic(step)}
    if uncut and uncut.virtual_stages > 1:  # only the first virtual stage's buckets block
        traffic |= {
            (x.all_reduce.axes, True, ALL_REDUCE) for x in steps[0].buckets() if x.parameters
        }
    for axes, overlapped, kind in traffic:
        key = tuple(axis for axis in axes if axis in everywhere), overlapped
        found[key] = found.get(key, False) or kind == ALL_TO_ALL
    exchanges = stages == 1 and found.pop((everywhere, False), False)
    sends = stages > 1 and not everywhere  # with one rank a stage, the stages' group is the default
    every = [Communicator(everywhere, is_default=True, all_to_all=exchanges, sends=sends)]
    for (axes, overlapped), all_to_all in sorted(found.items()):
        every.append(Communicator(axes, overlapped=overlapped, all_to_all=all_to_all))
    if stages > 1 and everywhere:
        every.append(Communicator((), tuple(range(stages)), sends=True))
    stage = steps[0].stage
    tied = {stage.homes(op) for op in stage.whole.of_kind(PARAMETER) if not op.on_host}
    return *every, *(Communicator((), each) for each in sorted(tied) if 1 < len(each) < stages)


def inner_calls(op: Op, strategy: Strategy, mesh: Shape) -> Iterator[tuple[Axes, str]]:
    """The axes and kinds of the collectives inside an op. Its sizes may be symbolic."""
    factors = factors_of(op)
    every = [
        (strategy.axes_splitting(factors.named(x.over)), ALL_REDUCE) for x in factors.rule.exchanges
    ]
    every.append((routed_axes(strategy), ALL_TO_ALL))
    if needs_whole_gradient(op):
        every.append((axes_with(strategy.outputs[0], REPLICATE, mesh), ALL_REDUCE))
    return (each for each in every if each[0])


def _traffic(step: Step) -> Iterator[tuple[Axes, bool, str]]:
    """The axes of each collective, whether it is overlapped, and its kind."""
    stage, assignment = step.stage, step.stage.assignment
    if first := routing_pass(step):
        yield from _traffic(first)
    for transfer in step.transfers():
        for at, reshard in enumerate(assignment.paths[transfer.edges[0]]):
            if reshard.kind not in LOCAL_KINDS:
                yield reshard.axes, at == transfer.overlapped, reshard.kind
    ops = {(op.signature, x): op for op, x in assignment.strategies.items() if not op.on_host}
    for (_, strategy), op in ops.items():
        if op.target:
            yield from (
                (axes, False, x) for axes, x in inner_calls(op, strategy, assignment.mesh.shape)
            )
        elif op.kind == PARAMETER:  # outside a step it is gathered whole, as for an export
            axes = tuple(at for at, held in enumerate(strategy.outputs[0]) if held.is_shard)
            yield from [(axes, False, ALL_GATHER)] * bool(axes)
    for bucket in step.buckets():
        if bucket.parameters and not bucket.parameters[0].on_host:
            yield bucket.all_reduce.axes, bucket.overlapped, ALL_REDUCE
    for each in step.final:
        if isinstance(each, SumGradient) and not each.stages and not each.parameter.on_host:
            yield replica_axes(stage, each.parameter), False, ALL_GATHER
