"""A model's weights, split as a plan stores them and put back in the model's own places."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from costmodel.errors import ShardwrightError
from costmodel.layout import Layout, Shape, replicated
from executor import ranks
from executor.collectives import local_part, whole
from executor.grid import Grid, Stages
from executor.messages import broadcast
from executor.startup import Part, Startup, box_of
from executor.torch_internals import distributed_like, local_tensor
from executor.weight_files import Box
from planner import torch_internals
from planner.capture.slots import Slot, tensor_slots
from planner.graph import Graph
from planner.kinds import CONSTANT, PARAMETER
from planner.plan import Program

_TAKEN = "_taken_over_by_shardwright"
_STAGED = "_in_a_shardwright_pipeline"


@dataclass
class Stored:
    """A DTensor of the global shape. A table with sparse gradients is a plain tensor of this
    rank's part instead, since torch's optimizers take no sparse DTensor. Outside its `stages`,
    a parameter is on the meta device."""

    parameter: nn.Parameter
    shape: Shape
    layout: Layout
    grid: Grid
    stages: Stages

    @property
    def is_here(self) -> bool:
        return self.grid.stage in self.stages

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of the parameter or its gradient, sharing its memory."""
        return (local_tensor(tensor) if isinstance(tensor, DTensor) else tensor).detach()

    @functools.cached_property
    def box(self) -> Box:
        """Where this rank's part lies in the whole."""
        return box_of(self.shape, self.layout, self.grid)

    def like_parameter(self, local: torch.Tensor) -> torch.Tensor:
        if isinstance(self.parameter, DTensor):
            return _as_dtensor(local.to_dense(), self.shape, self.layout, self.grid)
        return local

    def whole(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The parameter or its gradient, on all ranks. Only its first stage's `tensor` is read."""
        grid = self.grid
        if grid.stage == self.stages[0]:
            assert tensor is not None
            found = whole(self.local(tensor).to_dense(), self.shape, self.layout, grid)
        else:
            found = torch.empty(self.shape, dtype=self.parameter.dtype, device=grid.device)
        return broadcast(found, self.stages[0], grid.all_stages, grid)

    def add_gradient(self, local: torch.Tensor) -> None:
        parameter = self.parameter
        if isinstance(parameter, DTensor):
            local = local.to_dense().contiguous()  # a fused optimizer takes that for granted
            if parameter.grad is None:
                parameter.grad = distributed_like(parameter, local)
            else:
                self.local(parameter.grad).add_(local)
        elif parameter.grad is None:
            parameter.grad = local
        else:
            parameter.grad = (
                local + parameter.grad if parameter.grad.is_sparse else parameter.grad + local
            )


def _as_dtensor(local: torch.Tensor, shape: Shape, layout: Layout, grid: Grid) -> DTensor:
    placements = [Shard(held.dim) if held.is_shard else Replicate() for held in layout]
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        local, grid.device_mesh, placements, shape=torch.Size(shape), stride=strides
    )


def check_weights(model: nn.Module) -> None:
    """Refuse weights that `take_over` can't move faithfully."""
    owners: dict[object, Slot] = {}
    for name, slot in tensor_slots(model).items():
        tensor = slot.tensor
        if nn.parameter.is_lazy(tensor):
            continue  # capture refuses it
        if isinstance(tensor, DTensor) or was_replaced(tensor) or is_staged(tensor):
            raise ShardwrightError(
                f"'{name}' is already distributed. Pass a fresh single-device model."
            )
        if tensor.layout != torch.strided:
            raise ShardwrightError(
                f"'{name}' is not dense. Give parallelize a model with dense weights."
            )
        other = owners.setdefault(_address(tensor), slot) if tensor.numel() else slot
        if other is not slot and other.kind == PARAMETER:
            raise ShardwrightError(
                f"'{name}' shares its memory with the parameter '{other.name}', and would stop "
                "following it. Tie weights by giving both modules the same Parameter, or clone it."
            )


def _address(tensor: torch.Tensor) -> object:
    if tensor.is_meta:
        return torch_internals.storage_id(tensor), tensor.storage_offset()
    return tensor.data_ptr()


def check_constants(graph: Graph) -> None:
    """A meta tensor that is no module's own has no name by which to give it values."""
    for op in graph.of_kind(CONSTANT):
        if op.key.is_meta:
            raise ShardwrightError(
                f"the model uses a tensor of shape {list(op.key.shape)} that is on the meta device "
                'and is no attribute of a module. Make it a buffer, or create it with device="cpu".'
            )


def take_over(
    model: nn.Module, graph: Graph, program: Program, grid: Grid, startup: Startup, seed: int
) -> dict[str, Stored]:
    """Keep this rank's part of each weight. What `startup` doesn't give is rank 0's."""
    slots = tensor_slots(model)
    parameters = {op.key: op for op in graph.of_kind(PARAMETER)}
    grids = dict.fromkeys(slots, grid) | {name: grid.of(op) for name, op in parameters.items()}
    parts = {
        name: Part(replicated(grid.shape), slot.tensor.dtype, grid.device)
        for name, slot in slots.items()
    } | {
        name: Part(program.by_name[op.name].outputs[0].layout, op.output.dtype, grids[name].device)
        for name, op in parameters.items()
    }
    homes = {name: program.by_name[op.name].stages or (0,) for name, op in parameters.items()}
    here = {name: x for name, x in parts.items() if grid.stage in homes.get(name, grid.all_stages)}
    given = ranks.together(lambda: startup.local_values(here, grid))
    stored = {}
    for name, slot in slots.items():
        grid, part = grids[name], parts[name]
        local = (
            given.pop(name, None) if startup.gives(name) else _from_first(slot.tensor, part, grid)
        )
        if slot.kind != PARAMETER:
            assert local is not None
            slot.put(local.requires_grad_(slot.tensor.requires_grad))
            continue
        shape = tuple(slot.tensor.shape)
        if local is None or name not in here:
            local = torch.empty(shape, dtype=part.dtype, device="meta")
        elif not graph.has_sparse_gradient(parameters[name]):
            local = _as_dtensor(local, shape, part.layout, grid)
        parameter = nn.Parameter(local, slot.tensor.requires_grad)
        if grid.stages > 1:
            setattr(parameter, _STAGED, True)
        stored[name] = Stored(parameter, shape, part.layout, grid, homes[name])
        slot.put(parameter)
        _release(slot.tensor)
    return stored


def _from_first(tensor: torch.Tensor, part: Part, grid: Grid) -> torch.Tensor:
    values = tensor.detach().to(grid.device, memory_format=torch.contiguous_format, copy=True)
    dist.broadcast(values.view(-1).view(torch.uint8), src=0, group=grid.everyone)
    local = local_part(values, part.layout, grid)
    is_part = local.shape != values.shape
    return local.to(part.device, part.dtype, copy=is_part, memory_format=torch.contiguous_format)


def _release(parameter: torch.Tensor) -> None:
    """Free an original's memory, whoever still holds it, and make any later use of it show."""
    filler = math.nan if parameter.is_floating_point() else 0
    parameter.grad = None
    parameter.data = parameter.new_full((), filler).expand(parameter.shape)
    setattr(parameter, _TAKEN, True)


def are_alike(parameters: Sequence[torch.Tensor]) -> bool:
    """Whether one kernel can take them all: none is a sparse table, on the host, or complex."""
    kinds = {
        id(held.device_mesh) if isinstance(held, DTensor) and not held.is_complex() else None
        for held in parameters
        if not (held.is_meta and is_staged(held))
    }
    return len(kinds) == 1 and None not in kinds


def is_staged(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, _STAGED)


def was_replaced(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, _TAKEN)
