"""Turns the user's pins into constraints on ops' strategies, and refuses impossible ones."""

import difflib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from costmodel.errors import ShardwrightError
from costmodel.layout import PARTIAL, Shape, slices
from planner.graph.dag import Graph, Op, Span, Value
from planner.graph.kinds import INPUT, RESHARD
from planner.options import Options, Pin, Splits, matches, parse_pin
from planner.plan.program import whole_name
from planner.rules import factors_of
from planner.sharding.pinned_results import reshard_name, with_reshards
from planner.sharding.strategies import Option, Strategy, placements


class Demand(NamedTuple):
    """A pin's constraint: the op's tensor at `position` (inputs, then outputs) has `slices`."""

    position: int
    slices: Shape
    what: str  # the pin, as errors name it


Demands = dict[Op, tuple[Demand, ...]]


def satisfies(op: Op, strategy: Strategy, demands: Sequence[Demand], mesh: Shape) -> bool:
    """Whether the strategy meets all the op's pins."""
    layouts = (*strategy.inputs, *strategy.outputs)
    # Devices that a pin leaves over replicate the work, so operands may not be Partial there.
    may_be_partial = (*factors_of(op).rule.added, *range(len(op.inputs), len(layouts)))
    return all(
        slices(len(wanted), layouts[position], mesh) == wanted
        and (position in may_be_partial or PARTIAL not in layouts[position])
        for position, wanted, _ in demands
    )


def serves_pin(op: Op, option: Option, demands: Sequence[Demand]) -> bool:
    """Whether the option splits a dimension that a pin wants split."""
    held = placements(factors_of(op), option)
    return any(held[at].is_shard and wanted[held[at].dim] > 1 for at, wanted, _ in demands)


def pinned_spans(
    graph: Graph, options: Options, modules: Sequence[str]
) -> list[tuple[Pin, list[Span]]]:
    """Each pin, from the model's code or the options, with the calls or ops that it matches."""
    in_code = (span for span in graph.spans if span.strategy is not None)
    pins = [(parse_pin(span.name, span.strategy), [span]) for span in in_code]
    return pins + [(pin, _matching(graph, pin, modules)) for pin in options.parsed_pins]


def with_pinned_results(
    graph: Graph, options: Options, devices: int, modules: Sequence[str]
) -> Graph:
    """The graph with a reshard after each op whose pinned inputs don't give its pinned results."""
    names = {
        reshard_name(op, demand.position - len(op.inputs))
        for op, demands in _all_demands(graph, options, devices, modules).items()
        if _needs_reshard(op, demands, devices)
        for demand in demands
        if demand.position >= len(op.inputs)
    }
    return with_reshards(graph, names) if names else graph


def _needs_reshard(op: Op, demands: Sequence[Demand], devices: int) -> bool:
    factors = factors_of(op)
    counts = {
        names: count
        for position, wanted, _ in demands
        if position < len(op.inputs)
        for names, count in zip(factors.operands[position], wanted, strict=True)
    }
    try:
        _check_against_rule(op, demands, devices)
    except ShardwrightError:  # a fault of the inputs alone, or the results alone, shows again
        return bool(counts)
    # Where the inputs decide the strategy, results are pinned only to complete a partial sum.
    is_decided = all((factor,) in counts for factor in factors.splittable)
    return is_decided and any(counts.get((factor,), 1) > 1 for factor in factors.summed)


def resolve_pins(graph: Graph, options: Options, devices: int, modules: Sequence[str]) -> Demands:
    """Each pinned op's constraints. Raises if they contradict each other or the op's rule."""
    found = _all_demands(graph, options, devices, modules)
    for op, demands in found.items():
        _check_against_rule(op, demands, devices)
    return found


def _all_demands(graph: Graph, options: Options, devices: int, modules: Sequence[str]) -> Demands:
    found: defaultdict[Op, list[Demand]] = defaultdict(list)
    pins = pinned_spans(graph, options, modules)
    named = [(f"pin '{pin.key}'", pin, span) for pin, spans in pins for span in spans]
    if (splits := options.parsed_input_splits) is not None:
        inputs = graph.of_kind(INPUT)
        span = Span(
            "", None, (), tuple(op.output for op in inputs), frozenset(op.name for op in inputs)
        )
        named.append(("input_splits", Pin("", None, splits), span))

    for what, pin, span in named:
        for op, demand in _demands(graph, what, pin, span, devices):
            found[op].append(demand)
    return {op: tuple(demands) for op, demands in found.items()}


def demands_in(graph: Graph, demands: Demands) -> Demands:
    """Carries constraints over, by op name, to the graph that micro-batching rewrote."""
    by_name = {(op.name, op.kind): wanted for op, wanted in demands.items()}
    # By kind too, since the sink of a sum for the routing pass is named after that sum.
    names = ((op, (whole_name(op.name), op.kind)) for op in graph.ops if by_name)
    return {op: by_name[name] for op, name in names if name in by_name}


def divide_evenly(demands: Demands) -> bool:
    """Whether every pinned count divides its dimension, which a micro-batch may have shortened."""
    return all(
        size % count == 0
        for op, own in demands.items()
        for position, wanted, _ in own
        for size, count in zip((*op.inputs, *op.outputs)[position].shape, wanted, strict=True)
    )


def _matching(graph: Graph, pin: Pin, modules: Sequence[str]) -> list[Span]:
    if ":" in pin.key:
        names = [op.name for op in graph.ops]
        spans = [
            Span(op.name, None, op.inputs, op.outputs, frozenset([op.name]))
            for op in graph.ops
            if matches(op.name, pin.key) and RESHARD not in op.name
        ]
    else:
        names = list(modules)
        spans = [s for s in graph.spans if s.strategy is None and matches(s.name, pin.key)]
    if spans:
        return spans
    if any(matches(name, pin.key) for name in names):
        raise ShardwrightError(
            f"pin '{pin.key}' names a module that forward never calls. Pin the modules in it."
        )
    nearest = difflib.get_close_matches(pin.key, names, 1, cutoff=0.3)
    advice = (
        f"Did you mean '{nearest[0]}'?" if nearest else "Use a path from model.named_modules()."
    )
    raise ShardwrightError(
        f"pin '{pin.key}' matches no {'op' if ':' in pin.key else 'module'}. {advice}"
    )


def _demands(
    graph: Graph, what: str, pin: Pin, span: Span, devices: int
) -> Iterator[tuple[Op, Demand]]:
    if pin.inputs is not None:
        for value, wanted in _paired(what, span, "input", span.inputs, pin.inputs, devices):
            uses = list(graph.uses.get(value, ()))
            for op, position in uses:
                if op.is_inserted and span.op_names != {op.name}:  # the pin is for what it feeds
                    uses += graph.uses[op.output]
                elif op.name in span.op_names:
                    yield op, Demand(position, wanted, what)
    if pin.outputs is not None:
        for value, wanted in _paired(what, span, "output", span.outputs, pin.outputs, devices):
            if value in graph.uses:
                op = graph.producer[value]
                near = (op, *(use.op for use in graph.uses[value]))
                if reshard := next((each for each in near if RESHARD in each.name), None):
                    yield reshard, Demand(0, wanted, what)
                else:
                    yield op, Demand(len(op.inputs) + op.outputs.index(value), wanted, what)


def _paired(
    what: str, span: Span, role: str, values: Sequence[Value], splits: Splits, devices: int
) -> list[tuple[Value, Shape]]:
    """Pairs a call's tensors with a pin's slice counts, after checking ranks and divisibility."""
    owner = f"'{span.name}'" if span.name else "the batch"
    if len(values) != len(splits):
        order = " Its arguments come first, then its own parameters." if role == "input" else ""
        raise ShardwrightError(
            f"{what} has {len(splits)} tuples for the {len(values)} {role} tensors of {owner}, of "
            f"shapes {[value.shape for value in values]}. Give one for each.{order}"
        )
    for index, (value, wanted) in enumerate(zip(values, splits, strict=True)):
        tensor = f"{role} {index} of {owner}"
        if len(wanted) != value.rank:
            raise ShardwrightError(
                f"{what} gives {wanted} for {tensor}, which has shape {value.shape}. Give "
                f"{value.rank} counts, one for each dimension."
            )
        for dim, (size, count) in enumerate(zip(value.shape, wanted, strict=True)):
            if size % count:
                possible = [n for n in range(1, devices + 1) if devices % n == 0 == size % n]
                raise ShardwrightError(
                    f"{what} splits dimension {dim} of {tensor} (size {size}) into {count} slices, "
                    f"which doesn't divide.\nOn {devices} devices it can take "
                    f"{', '.join(map(str, possible))}."
                )
        _check_devices(what, f"{tensor} into {wanted}", math.prod(wanted), devices)
    return list(zip(values, splits, strict=True))


def _check_devices(what: str, split: str, needed: int, devices: int) -> None:
    if devices % needed:
        raise ShardwrightError(
            f"{what} splits {split}, which needs {needed} devices or a multiple; there are "
            f"{devices}. Use counts whose product divides {devices}."
        )


def _check_against_rule(op: Op, demands: Sequence[Demand], devices: int) -> None:
    """Raises for the contradictions between an op's pins and its rule that show on any mesh."""
    factors = factors_of(op)
    tensors = (*factors.operands, *factors.results)
    counts: dict[tuple[str, ...], tuple[int, str]] = {}
    for position, wanted, what in demands:
        for dim, (names, count) in enumerate(zip(tensors[position], wanted, strict=True)):
            if count > 1 and not set(names).intersection(factors.splittable):
                raise ShardwrightError(
                    f"{what} splits dimension {dim} of a tensor that {op} needs unsplit along it. "
                    "Give 1 there."
                )
            other, other_pin = counts.setdefault(names, (count, what)) if names else (count, what)
            if other != count:
                clash = "itself" if other_pin == what else other_pin
                raise ShardwrightError(
                    f"{what} contradicts {clash}: {op} would have dimensions that belong together "
                    f"in {other} slices and in {count}. Give them the same count."
                )
    alone = {names[0]: count for names, (count, _) in counts.items() if len(names) == 1}
    together = [alone.pop(factor, 1) for factor in factors.rule.routes or ()]  # on the same axes
    needed = math.prod(alone.values()) * math.lcm(*together)
    _check_devices(demands[0].what, str(op), needed, devices)
