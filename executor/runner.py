"""One step on one rank: find the program for this batch, run it, and apply its side effects."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from costmodel.layout import Layout
from executor import ranks
from executor.collectives import local_part
from executor.faults import GRAPHS_DIFFER
from executor.feeding import Fed, Feeder
from executor.grid import Grid
from executor.parameters import Stored
from executor.programs import Programs
from planner import kinds, torch_internals
from planner.capture.batch import read_batch
from planner.capture.export import Purpose, Trace
from planner.capture.slots import Slot, assign
from planner.capture.variants import Variants
from planner.graph import Graph, Op
from planner.plan import Plan

Sinks = Mapping[Op, torch.Tensor]


@dataclasses.dataclass
class Runner:
    variants: Variants
    plan: Plan
    grid: Grid
    stored: Mapping[str, Stored]
    feeder: Feeder
    seed: int
    steps: int = 0
    compiles: bool = False
    last_graph: Graph | None = None

    def __post_init__(self) -> None:
        self._frozen = {name: not x.parameter.requires_grad for name, x in self.stored.items()}
        homes = {name: stored.stages for name, stored in self.stored.items()}
        self._programs = Programs(self.plan, self.grid, homes, self.feeder.axes, self.compiles)

    def step(self, batch: Any, purpose: Purpose) -> Any:
        """The loss, or the model's output for a prediction."""
        fed = self.feeder.feed(read_batch(batch))
        if self.grid.stages > 1:
            self._follow_freezing()
        slots = self._slots()
        sized = self.variants.at(fed.batch, fed.shapes, purpose)
        whole = sized.graph(self.feeder.global_contents(fed, sized.masks.inputs))
        # Stages that disagree about their messages would never get as far as comparing stamps.
        if self.grid.stages > 1 and len(set(ranks.tell_all(whole.fingerprint))) > 1:
            raise ShardwrightError(GRAPHS_DIFFER)
        run, self.last_graph = self._programs.work_for(whole, fed.split), whole
        source = functools.partial(self._source, fed, slots)
        with torch.inference_mode(False), torch.set_grad_enabled(purpose is Purpose.TRAIN):
            results = run(source, self.seed, self.steps)
        results.raise_faults()
        with torch.no_grad():
            while results.gradients:  # one by one, so that adding to old ones frees the new
                op, gradient = results.gradients.popitem()
                self.stored[op.key].add_gradient(gradient)
            self._side_effects(results.sinks, slots, sized.trace)
        self.steps += purpose is Purpose.TRAIN
        return _output(results.sinks, sized.trace) if purpose is Purpose.PREDICT else results.loss

    def _follow_freezing(self) -> None:
        """A stage's `parameters()` are its own, so it must tell the others which it has frozen."""
        now = {name: not stored.parameter.requires_grad for name, stored in self.stored.items()}
        changes = {name: flag for name, flag in now.items() if flag != self._frozen[name]}
        for told in ranks.tell_all(changes):
            self._frozen |= told
            for name, is_frozen in told.items():
                self.stored[name].parameter.requires_grad_(not is_frozen)

    def _slots(self) -> dict[str, Slot]:
        slots = self.variants.slots()
        for name, slot in slots.items():
            ours = name in self.stored and slot.tensor is self.stored[name].parameter
            if slot.kind == kinds.PARAMETER and not ours:
                raise ShardwrightError(
                    f"the parameter '{name}' was added or replaced after parallelize. Change the "
                    "model first, and then parallelize it."
                )
        return slots

    def _source(self, fed: Fed, slots: Mapping[str, Slot], op: Op, layout: Layout) -> torch.Tensor:
        if op.kind == kinds.PARAMETER:
            stored = self.stored[op.key]
            return stored.local(stored.parameter)
        if op.kind == kinds.INPUT:
            tensor = fed.batch.tensors[op.key]
            tensor = tensor if op.key in fed.split else local_part(tensor, layout, self.grid)
            return tensor.to(self.grid.device).contiguous()
        held: torch.Tensor = op.key if op.kind == kinds.CONSTANT else slots[op.key].tensor
        return held.detach().to(self.grid.device, op.output.dtype)

    def _side_effects(self, sinks: Sinks, slots: Mapping[str, Slot], trace: Trace) -> None:
        # One effect's value may be a view of what another overwrites.
        effects = {
            op: x.clone() for op, x in sinks.items() if op.kind in (kinds.WRITE, kinds.ASSIGN)
        }
        for op, tensor in effects.items():
            if op.kind == kinds.ASSIGN:
                assign(self.variants.subject.model, op.key, tensor)
            elif stored := self.stored.get(op.key):
                if stored.is_here:
                    part = local_part(tensor, stored.layout, stored.grid)
                    stored.local(stored.parameter).copy_(part)
            else:
                slots[op.key].tensor.copy_(tensor)
        for update in trace.updates:
            update.apply()


def _output(sinks: Sinks, trace: Trace) -> Any:
    tensors = (x.clone() for op, x in sinks.items() if op.kind == kinds.OUTPUT)
    structure, is_tensor = trace.output_structure
    return torch_internals.unflatten(
        [next(tensors) if flag else None for flag in is_tensor], structure
    )
