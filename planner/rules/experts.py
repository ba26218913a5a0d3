"""A mixture of experts as one op: each token goes to its experts, and their results are summed.

How many rows an expert gets depends on the data, so those rows exist only inside the op. An axis
may split the tokens, the experts or their hidden units; or both tokens and experts, and then rows
travel to their experts and back by all-to-all. No row is ever dropped.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from costmodel.layout import Placement
from planner.graph import Op, Value, map_leaves, result_tensors
from planner.kinds import EXPERTS
from planner.rules.grouped import Runs, Shuffle, has_values, product, run_ends
from planner.rules.rule import IndexRange, Routing, Rule, Site, rule, words

# The kinds of step that take a row's own slice of a stack, which has one for each expert.
PRODUCT, LOOKUP = "expert_product", "expert_lookup"
TOKENS, EXPERT, HIDDEN = "t", "e", "f"


@dataclass(frozen=True)
class Experts:
    """What each row goes through: `steps` that lead from `entry` to `result`, and take `operands`.

    The steps are those of the first layer that had this `structure`, with all its rows. They treat
    each row alone, so they run on any number. `hidden` says where tensors have the hidden units.
    """

    structure: Hashable
    steps: tuple[Op, ...] = field(compare=False)
    entry: Value = field(compare=False)
    result: Value = field(compare=False)
    operands: tuple[Value, ...] = field(compare=False)
    hidden: Mapping[Value, Placement] = field(compare=False)

    @property
    def stacks(self) -> list[Value]:
        return [step.args["stack"] for step in self.steps if step.kind in (PRODUCT, LOOKUP)]

    @property
    def count(self) -> int:
        return self.stacks[0].shape[0]

    def __call__(
        self,
        tokens: torch.Tensor,
        choices: torch.Tensor,
        weights: torch.Tensor,
        operands: Sequence[torch.Tensor],
        dtype: torch.dtype,
        site: Site | None = None,
    ) -> torch.Tensor:
        routing = site.routing(EXPERT) if site else Routing(self.count)
        slots = choices.flatten().long()
        if routing.slots:
            slots = torch.tensor(routing.slots).to(slots.device)[slots]
        slots, order = slots.sort(stable=True)
        kept = len(slots) if routing.parts == routing.peers else _kept(slots, routing)
        shuffle = Shuffle(order, kept, len(order) // len(tokens))
        weights = Shuffle(order, kept).spread(weights.reshape(-1, 1))
        if site and routing.peers > 1:
            rows = self._elsewhere(shuffle.spread(tokens), slots, operands, routing, site)
        else:
            runs = Runs(slots[:kept], routing.here)
            rows = self._through(shuffle.spread(tokens), runs, operands)
        return shuffle.collect(rows * weights).to(dtype)

    def _elsewhere(
        self,
        rows: torch.Tensor,
        slots: torch.Tensor,
        operands: Sequence[torch.Tensor],
        routing: Routing,
        site: Site,
    ) -> torch.Tensor:
        """Every device runs the same three all-to-alls, even with nothing to send or receive."""
        ends, ones = run_ends(slots, routing.peers * routing.width), [1] * routing.peers
        sent = ends.diff(prepend=ends.new_zeros(1)).view(routing.peers, routing.width)
        received = site.all_to_all(sent, ones, ones)
        if has_values(sent):
            out, back = torch.stack([sent, received]).sum(2).tolist()
        else:
            totals = len(rows), routing.assumed_rows(len(slots))
            out, back = ([total] + [0] * (routing.peers - 1) for total in totals)
        rows = site.all_to_all(rows, out, back)
        if routing.width == 1:
            rows = self._through(rows, Runs(slots.new_zeros(len(rows)), 1), operands)
        else:  # they come by sender, and then by expert
            owners = torch.arange(routing.width, device=rows.device).repeat(routing.peers)
            owners = owners.repeat_interleave(received.flatten(), output_size=len(rows))
            owners, order = owners.sort(stable=True)
            shuffle = Shuffle(order, len(order))
            rows = shuffle.spread(rows)
            rows = shuffle.collect(self._through(rows, Runs(owners, routing.here), operands))
        return site.all_to_all(rows, back, out)

    def _through(
        self, rows: torch.Tensor, runs: Runs, operands: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        held = {self.entry: rows, **dict(zip(self.operands, operands, strict=True))}
        last_users = {value: step for step in self.steps for value in step.inputs}
        for step in self.steps:
            args = map_leaves(held.__getitem__, dict(step.args), Value)
            if step.kind == PRODUCT:
                held[step.output] = product(runs=runs, **args)
            elif step.kind == LOOKUP:
                held[step.output] = args["stack"][runs.owners]
            else:
                assert step.target is not None
                held.update(zip(step.outputs, result_tensors(step.target(**args)), strict=True))
            del args
            held = {value: x for value, x in held.items() if last_users.get(value) is not step}
        return held[self.result]


def _kept(slots: torch.Tensor, routing: Routing) -> int:
    """How many rows are for this device and its peers."""
    if has_values(slots):
        return int((slots < routing.peers * routing.width).sum())
    return routing.assumed_rows(len(slots))


@rule(EXPERTS)
def mixture(op: Op) -> Rule:
    experts = op.target
    assert isinstance(experts, Experts)
    stacks, sizes = experts.stacks, {}
    tensors = [words(TOKENS, "_ " * (value.rank - 1)) for value in op.inputs[:3]]
    for at, value in enumerate(experts.operands):
        dims = [EXPERT if value in stacks and not dim else "_" for dim in range(value.rank)]
        if held := experts.hidden.get(value):
            dims[held.dim], sizes[f"piece{at}"] = f"(piece{at} {HIDDEN})", held.outer
        tensors.append(words(dims))

    def local(site: Site, args: dict[str, Any]) -> Any:
        return site.call(args, site=site)

    matrices = [step.args["stack"] for step in experts.steps if step.kind == PRODUCT]
    return Rule(
        f"{', '.join(tensors)} -> {TOKENS} _",
        summed=words(EXPERT, HIDDEN),
        sizes=sizes,
        local=local,
        indices=(IndexRange(1, 0, experts.count),),
        flops=2.0 * op.inputs[1].elements * sum(x.elements for x in matrices) / experts.count,
        routes=(TOKENS, EXPERT),
    )
