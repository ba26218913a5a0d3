"""A pipeline stage's memory: all its virtual stages, their micro-batches in flight, and messages.

`memory` simulates one micro-batch in one virtual stage. This follows the stage's schedule, and adds
to each kind of pass the most that the stage ever holds beside it.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from costmodel.memory import ALLOWANCE, OPTIMIZERS, Memory
from planner.graph.dag import Op
from planner.graph.kinds import PARAMETER
from planner.pipeline.schedules import ticks
from planner.plan import program
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.pricing import price
from planner.step.instructions import Receive, Send, Step
from planner.step.memory import BEFORE_OPTIMIZER, Peaks, peaks
from planner.step.memory_tracker import GATHERED, GRADIENTS, KINDS, TEMPORARIES

_Turn = tuple[bool, int]  # whether it is a backward, and in which virtual stage


def stage_peaks(
    analysis: GraphAnalysis, steps: Sequence[Step], copies: Mapping[Op, int] | None = None
) -> Peaks:
    """`steps` has one for each virtual stage."""
    alone = [peaks(analysis, step, copies) for step in steps]
    if steps[0].stage.pipeline.stages == 1:
        return alone[0]
    repeated = sum((memory for _, memory in counted_again(analysis, steps)), Memory())
    return combined(analysis, steps, alone, np.array(repeated.parts))


def combined(
    analysis: GraphAnalysis, steps: Sequence[Step], alone: Sequence[Peaks], repeated: np.ndarray
) -> Peaks:
    """A stage's peaks, from those of each virtual stage `alone`.

    The parts may be those of several owners, end to end. The first one gets the messages.
    """

    def parts(key: tuple[str, str]) -> np.ndarray:
        return np.array([each[key] for each in alone])

    idle, in_gradients = parts((program.FORWARD, "")), _of_kind(repeated, GRADIENTS)
    kept = parts((program.BACKWARD, "")) - idle
    found: Peaks = {}

    def note(key: tuple[str, str], sizes: np.ndarray) -> None:
        found[key] = max(found.get(key, ()), tuple(sizes.tolist()), key=sum)

    for (is_backward, virtual), others in _beside_passes(steps, idle, kept).items():
        others = others - repeated + in_gradients
        for key, own in alone[virtual].items():
            if key[0] == (program.BACKWARD if is_backward else program.FORWARD):
                note(key, others + own)
    ends = parts(BEFORE_OPTIMIZER)
    sums, updates = (parts((x, "")) - ends for x in (program.GRADIENTS, program.OPTIMIZER))
    state = ends.sum(axis=0) - repeated + in_gradients  # until the virtual stages' are added up
    note((program.GRADIENTS, ""), state + _most(sums))
    kind = steps[0].stage.pipeline.cluster.device.kind
    at_once = OPTIMIZERS[analysis.optimizer].temporaries_of_all(kind)
    temporaries = updates.sum(axis=0) if at_once else _most(updates)
    note((program.OPTIMIZER, ""), ends.sum(axis=0) - repeated + temporaries)
    return found


def _of_kind(parts: np.ndarray, kind: int) -> np.ndarray:
    return np.where(np.arange(len(parts)) % KINDS == kind, parts, 0)


def _most(rows: np.ndarray) -> np.ndarray:
    """Each kind from the row that has the most of it."""
    columns = np.arange(rows.shape[1])
    fullest = rows.reshape(len(rows), -1, KINDS).sum(axis=1).argmax(axis=0)
    return np.asarray(rows[fullest[columns % KINDS], columns])


def _beside_passes(
    steps: Sequence[Step], idle: np.ndarray, kept: np.ndarray
) -> dict[_Turn, np.ndarray]:
    """A virtual stage holds `idle` between passes, and `kept` for each micro-batch in flight."""
    stage, (sent, received) = steps[0].stage, (_message_bytes(steps, x) for x in (Send, Receive))
    own = ticks(stage.pipeline.stages, stage.graph.micro_batches, len(steps))[stage.number]
    # Gathered weights come with the first forward, and gradients with the first backward.
    first = {(False, x): _of_kind(own, GATHERED) for x, own in enumerate(idle)}
    first |= {(True, x): _of_kind(own, GRADIENTS) for x, own in enumerate(idle)}
    # Sums alone say which pass is the fullest, and a schedule has thousands of passes.
    first_bytes, kept_bytes = {x: int(y.sum()) for x, y in first.items()}, kept.sum(axis=1).tolist()
    held_bytes, outgoing, inbox = int(idle.sum()) - sum(first_bytes.values()), 0, 0
    in_flight = [0] * len(steps)
    fullest: dict[_Turn, tuple[int, list[int], list[_Turn], int]] = {}
    for _, runs, receives in own:
        if runs:
            turn = is_backward, virtual = runs.is_backward, runs.virtual
            held_bytes += first_bytes.pop(turn, 0) - is_backward * kept_bytes[virtual]
            in_flight[virtual] -= is_backward
            inbox -= received[turn]
            if (total := held_bytes + outgoing + inbox) > fullest.get(turn, (-1,))[0]:
                fullest[turn] = total, in_flight.copy(), list(first_bytes), outgoing + inbox
            held_bytes += (not is_backward) * kept_bytes[virtual]
            in_flight[virtual] += not is_backward
            outgoing = sent[turn] or outgoing
        for each in receives:
            inbox += received[each.is_backward, each.virtual]
    found = {}
    for turn, (_, counts, later, messages) in sorted(fullest.items()):
        held = idle.sum(axis=0) - sum(first[x] for x in later) + np.array(counts) @ kept
        found[turn] = held - idle[turn[1]]
        found[turn][TEMPORARIES] += round((1 + ALLOWANCE) * messages)
    return found


def _message_bytes(steps: Sequence[Step], kind: type[Send | Receive]) -> dict[_Turn, int]:
    return {
        (body is step.backward, step.stage.virtual): sum(
            step.stage.local_bytes(*op.inputs, *op.outputs)
            for each in body
            if isinstance(each, kind)
            for op in each.ops
        )
        for step in steps
        for body in (step.forward, step.backward)
    }


def counted_again(analysis: GraphAnalysis, steps: Sequence[Step]) -> Iterator[tuple[Op, Memory]]:
    """The state of the weights that several of the virtual stages use, beyond its first count."""
    seen = set()
    for step in steps:
        assignment = step.stage.assignment
        for op in step.stage.graph.of_kind(PARAMETER):
            if op in seen:
                cost_key, strategy = analysis.cost_keys[op], assignment.strategies[op]
                yield op, price(cost_key, strategy, assignment.mesh, analysis.optimizer).memory
            seen.add(op)
