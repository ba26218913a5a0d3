"""The additive cost model: what each op and each reshard adds to each of a step's ten totals.

    time   >= EXPOSED + (1 - overlap) * OVERLAPPED + sum(max(0, total) for total in PASSES)
    memory >= max(MOMENTS)

A pass's total is the traffic that could overlap in it, less its compute. The moments are the
backward of the peak op and of the largest prefetch unit (see `FoldedGraph`), and the optimizer's
step. TRANSIENT estimates what else is live around the first two, and is no part of the bound.

An op's or a reshard's totals are `measures @ coefficients`: the measures depend on the strategy,
and the coefficients on how often it runs and how long its result lives. Coefficients for one count
of micro-batches scale to a higher one, leaving out only what grows with the count (latencies), so
they bound its totals from below.

A pipeline's totals are those of the average stage, with its share of the bubble. It keeps
activations for the harmonic mean of the stages' micro-batches in flight. The plain mean would give
no bound, as late stages can save more of each micro-batch than early ones.
"""

import functools
from typing import NamedTuple

import numpy as np

from costmodel.layout import Layout
from costmodel.mesh import Mesh
from costmodel.routes import Routes
from planner.graph.kinds import INPUT
from planner.search.folding import EdgeState, Multiplicity, OpState
from planner.sharding.pricing import CostKey, price
from planner.sharding.saved_tensors import EdgeTraits
from planner.sharding.strategies import Strategy
from planner.step.prefetch import SMALL_BYTES

EXPOSED, OVERLAPPED, TRANSIENT = range(3)
PEAK_OP, LARGEST_UNIT, OPTIMIZER_STEP = MOMENTS = [3, 4, 5]
FIRST_FORWARD, LATER_FORWARDS, LAST_BACKWARD, EARLIER_BACKWARDS = PASSES = [6, 7, 8, 9]
TOTALS = 10

# An edge's policies, the leanest first. For a sharded weight they are ZeRO-3, ZeRO-2 and ZeRO-1.
RESHARD, KEEP, ACCUMULATE = POLICIES = range(3)
RULED_OUT = 1e30  # seconds for a policy that can't apply; inf would turn a measure of 0 into NaN
# A reshard's measures: its times, and the parts of those that can't overlap; its bytes before and
# after, and the same again only if it makes the tensor larger; and two flags. All are 0 where the
# layouts are the same.
RESHARD_MEASURES = 10
_FORWARD_S, _BACKWARD_S, _BLOCKING_FORWARD_S, _BLOCKING_BACKWARD_S = range(4)
_BEFORE, _AFTER, _UNGROWN, _GROWN, _GROWS, _SHRINKS = range(4, RESHARD_MEASURES)

_UNIT = np.eye(TOTALS)
_IN_BACKWARD = _UNIT[PEAK_OP] + _UNIT[LARGEST_UNIT]


class StepTerms(NamedTuple):
    """What the coefficients depend on, beside the op or the edge."""

    micro_batches: int
    priced_count: int  # the count of micro-batches that the graph is written for
    overlap: float
    regions: int  # checkpointed ones, which are recomputed one at a time
    live_share: float  # of all ops' outputs, the share that is live at once
    stages: int
    in_flight: float
    virtual_stages: int = 1
    fixed_policies: tuple[int, int] | None = None  # of activations and of weights

    @property
    def bubble_factor(self) -> float:
        return 1 + (self.stages - 1) / (self.micro_batches * self.virtual_stages)

    @property
    def stage_share(self) -> np.ndarray:
        return np.where(_UNIT[TRANSIENT], 1, 1 / self.stages)


class OpKind(NamedTuple):
    """What ops share whose measures count alike."""

    makes_weight: bool  # in full for every micro-batch
    is_input: bool
    is_offloaded: bool
    is_dropped: bool
    is_repeated: bool
    number: Multiplicity

    @staticmethod
    def of(state: OpState, number: Multiplicity, is_weight: bool) -> "OpKind":
        op = state.cost_key.op
        own = is_weight and bool(op.target), op.kind == INPUT, bool(op.uploaded_as)
        return OpKind(*own, state.is_dropped, state.is_repeated, number)


class EdgeKind(NamedTuple):
    """What edges share that cost the same between the same layouts."""

    is_weight: bool
    widening: int  # of a gradient that is accumulated over micro-batches
    state: EdgeState
    number: Multiplicity


def estimated_bytes(totals: np.ndarray, transient_share: float = 1.0) -> np.ndarray:
    """The memory at each of the MOMENTS, with the transient tensors."""
    transient = transient_share * totals[..., [TRANSIENT]] * _IN_BACKWARD[MOMENTS]
    sizes: np.ndarray = totals[..., MOMENTS] + transient
    return sizes


@functools.lru_cache(maxsize=16384)
def op_measures(
    cost_key: CostKey, strategies: tuple[Strategy, ...], mesh: Mesh, optimizer: str
) -> np.ndarray:
    """A row for each strategy, and a column for each row of `op_coefficients`."""
    op, rows = cost_key.op, []
    allocates = bool(op.target) and not op.is_view and not op.on_host
    for strategy in strategies:
        cost = price(cost_key, strategy, mesh, optimizer)
        rows.append(
            (
                cost.forward_s,
                cost.backward_s,
                cost.optimizer_s + cost.transfer_s + sum(x.time_s for x in cost.collectives),
                cost.repeat_s - cost.forward_s,
                cost.reduction_s,
                cost.memory.parameter_bytes + cost.memory.optimizer_bytes,
                cost.memory.gradient_bytes,
                cost.memory.activation_bytes,
                op.output.local_bytes(strategy.outputs[0], mesh.shape) if allocates else 0,
                cost.addition_s,
            )
        )
    return np.array(rows)


@functools.lru_cache(maxsize=16384)
def op_coefficients(kind: OpKind, terms: StepTerms, temporaries: float) -> np.ndarray:
    """The totals for one unit of each of an op's measures.

    The optimizer's step allocates `temporaries` copies of the gradients.
    """
    number, count, total = kind.number, terms.micro_batches, kind.number.total
    scale, temporaries = count / terms.priced_count, 0 if kind.is_offloaded else temporaries
    runs, share = (scale, 1.0) if kind.makes_weight else (1.0, 1 / scale)
    with_bubble = terms.bubble_factor * _UNIT[EXPOSED]
    forward, backward = (
        total * runs * (with_bubble - (_UNIT[one] + (count - 1) * _UNIT[others]) / count)
        for one, others in ((FIRST_FORWARD, LATER_FORWARDS), (LAST_BACKWARD, EARLIER_BACKWARDS))
    )
    exposed, stored = total * _UNIT[EXPOSED], total * (_IN_BACKWARD + _UNIT[OPTIMIZER_STEP])
    if kind.is_input:
        saved = stored
    elif kind.is_dropped:
        saved = share * total / terms.regions * _UNIT[TRANSIENT]
    else:
        saved = share * (_saved(number, terms) + (total - number.before_peak_op) * _UNIT[TRANSIENT])
    repeats = kind.is_repeated and not kind.makes_weight  # that needn't, if its reshard is kept
    return terms.stage_share * np.array(
        [
            forward + repeats * backward,
            backward,
            exposed,
            repeats * exposed,
            _traffic(number, LAST_BACKWARD, terms.overlap),
            stored,
            total * ((1 + temporaries) * _UNIT[OPTIMIZER_STEP] + (count > 1) * _IN_BACKWARD),
            saved,
            share * total * terms.live_share * _UNIT[TRANSIENT],
            (count - terms.priced_count) * exposed,
        ]
    )


@functools.lru_cache(maxsize=1024)
def reshard_measures(
    routes: Routes, sources: tuple[Layout, ...], targets: tuple[Layout, ...], coalesced: int
) -> tuple[np.ndarray, np.ndarray]:
    """A row for each measure with a column for each pair of layouts; and the pairs' whole times.

    A small all-gather may share its latency among up to `coalesced` weights. That is 0 for what
    is never prefetched. Of a prefetched path, only the longest collective overlaps.
    """
    times_s, forward_s = routes.times_s(sources, targets), routes.forward_s(sources, targets)
    before, after = routes.local_bytes(sources)[:, None], routes.local_bytes(targets)
    moves = (times_s > 0) & (times_s < np.inf)
    grows = moves & (after > before)
    backward_s = np.where(moves, times_s - forward_s, 0.0)
    if coalesced > 1:
        shared_s = routes.gather_latencies_s(sources, targets, SMALL_BYTES) * (1 - 1 / coalesced)
        forward_s, backward_s = forward_s - shared_s[0], backward_s - shared_s[1]
    sizes = before * moves, after * moves, before * grows, after * grows
    blocking_s = routes.beside_longest_s(sources, targets) if coalesced else 0 * np.array(sizes[:2])
    measures = np.array([forward_s, backward_s, *blocking_s, *sizes, grows, moves & ~grows])
    return measures.reshape(RESHARD_MEASURES, -1), times_s


def less_gains(measures: np.ndarray, gains_s: np.ndarray) -> np.ndarray:
    """A reshard's measures, less these seconds in forward and in backward."""
    found = measures.copy()
    found[[_FORWARD_S, _BACKWARD_S]] -= gains_s.reshape(2, -1)
    return found


@functools.lru_cache(maxsize=16384)
def reshard_coefficients(kind: EdgeKind, terms: StepTerms) -> np.ndarray:
    """The totals for one unit of each of a reshard's measures, indexed [policy, measure, total]."""
    found = np.zeros((len(POLICIES), RESHARD_MEASURES, TOTALS))
    (_add_weight if kind.is_weight else _add_activation)(kind, terms, found)
    found *= terms.stage_share
    if terms.fixed_policies and (kind.is_weight or not kind.state.is_dropped):
        if (policy := terms.fixed_policies[kind.is_weight]) == RESHARD:
            found[KEEP:, _GROWS, EXPOSED] = RULED_OUT
        else:
            found[:] = found[policy if terms.micro_batches > 1 else KEEP]
    if not kind.state.is_dropped:
        found[RESHARD, _SHRINKS, EXPOSED] = RULED_OUT
    elif not kind.is_weight:
        found[KEEP, _GROWS:, EXPOSED] = RULED_OUT
    if not kind.is_weight or terms.micro_batches == 1:
        found[ACCUMULATE, _GROWS:, EXPOSED] = RULED_OUT
    return found


def _add_activation(kind: EdgeKind, terms: StepTerms, found: np.ndarray) -> None:
    (traits, is_dropped, _), number = kind.state, kind.number
    share = terms.priced_count / terms.micro_batches
    runs = number.total * terms.priced_count * terms.bubble_factor
    found[:ACCUMULATE, [_FORWARD_S, _BACKWARD_S], EXPOSED] = runs
    found[RESHARD, _FORWARD_S, EXPOSED] *= 1 + traits.keeps_copy
    found[RESHARD, _AFTER, TRANSIENT] = share * (number.total / terms.regions if is_dropped else 1)
    _keep(kind.state, share * traits.keeps_copy * _saved(number, terms), found[KEEP])


def _add_weight(kind: EdgeKind, terms: StepTerms, found: np.ndarray) -> None:
    traits, number, count = kind.state.traits, kind.number, terms.micro_batches
    resharded, kept, accumulated = found
    found[:, [_FORWARD_S, _BACKWARD_S]] = prefetched = _weight_traffic(traits, number, terms)
    blocking = _weight_traffic(traits, number._replace(overlapped=0), terms)
    found[:, [_BLOCKING_FORWARD_S, _BLOCKING_BACKWARD_S]] = blocking - prefetched

    gradient, throughout = traits.backward * kind.widening, number.total * _IN_BACKWARD
    _keep(kind.state, throughout if count > 1 else traits.keeps_copy * _saved(number, terms), kept)
    _keep(kind.state, throughout, accumulated)
    # The accumulated gradient takes the place of the parameter's own.
    accumulated[_GROWN] += gradient * throughout
    accumulated[_UNGROWN] -= gradient * throughout
    for each in resharded, kept:
        each[_GROWN, LARGEST_UNIT] += number.reducing * gradient
        each[_GROWN, TRANSIENT] += gradient * (number.overlapped == 0)
    resharded[_GROWN, LARGEST_UNIT] += number.regathering * traits.keeps_copy
    resharded[_AFTER, TRANSIENT] += number.overlapped == 0


def _weight_traffic(traits: EdgeTraits, number: Multiplicity, terms: StepTerms) -> np.ndarray:
    """The totals of one second of a weight's reshard, indexed [policy, direction, total]."""
    first, later, last, earlier = (_traffic(number, each, terms.overlap) for each in PASSES)
    others = terms.micro_batches - 1
    every_backward = last + others * earlier
    every_forward = first + others * later + traits.keeps_copy * every_backward
    return np.array([(every_forward, every_backward), (first, every_backward), (first, last)])


def _keep(state: EdgeState, moments: np.ndarray, found: np.ndarray) -> None:
    """Counts the resharded tensor as live at these moments, and credits the original if it goes.

    Only a tensor's first edge is credited for shrinking it: a later one's source may be uncounted.
    """
    if not state.traits.frees_original or state.is_dropped:
        found[_AFTER] += moments
    else:
        found[_AFTER if state.is_first else _GROWN] += moments
        found[_BEFORE if state.is_first else _UNGROWN] -= moments


def _saved(number: Multiplicity, terms: StepTerms) -> np.ndarray:
    """The totals of one byte in each copy that lives from forward until its backward."""
    live = number.before_peak_op * _UNIT[PEAK_OP] + number.before_largest_unit * _UNIT[LARGEST_UNIT]
    return np.asarray(terms.in_flight * live)


def _traffic(number: Multiplicity, during: int, overlap: float) -> np.ndarray:
    """The totals of one second of each copy's weight traffic, in the pass `during`."""
    overlapped = _UNIT[OVERLAPPED] + overlap * _UNIT[during]
    return (number.total - number.overlapped) * _UNIT[EXPOSED] + number.overlapped * overlapped
