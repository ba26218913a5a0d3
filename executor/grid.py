"""The ranks arranged as a mesh: this rank's coordinates, and the process groups along its axes."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from costmodel.layout import Axes, Shape
from costmodel.mesh import rank_groups
from planner.graph import Op

_meshes: dict[int, DeviceMesh] = {}  # by identity, since a user's own mesh may equal one of these


def is_our_mesh(mesh: DeviceMesh) -> bool:
    return id(mesh) in _meshes


class Grid:
    """Without a `backend`, it has the default group's."""

    def __init__(self, shape: Shape, device: torch.device, backend: str | None = None) -> None:
        self.shape, self.device, self._backend = shape, device, backend
        self.coordinates = tuple(map(int, np.unravel_index(dist.get_rank(), shape)))
        own: Any = dict.fromkeys(range(len(shape)), backend) if backend else None
        self.device_mesh: DeviceMesh = init_device_mesh(device.type, shape, backend_override=own)
        _meshes[id(self.device_mesh)] = self.device_mesh
        self._groups: dict[Axes, dist.ProcessGroup | None] = {}
        self._background_groups: dict[Axes, dist.ProcessGroup] = {}

    @functools.cached_property
    def host(self) -> "Grid":
        """The same ranks on their CPUs. All must first ask for it at the same point."""
        return Grid(self.shape, torch.device("cpu"), "gloo")

    def of(self, op: Op) -> "Grid":
        return self.host if op.on_host else self

    def size(self, axes: Axes) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def index(self, axes: Axes) -> int:
        """This rank's position in its group along these axes."""
        position = 0
        for axis in axes:
            position = position * self.shape[axis] + self.coordinates[axis]
        return position

    def group(self, axes: Axes, background: bool = False) -> dist.ProcessGroup | None:
        """None is the default group. All ranks must first ask for groups in the same order.

        Background traffic has groups of its own, or a blocking collective would queue behind it.
        """
        if background:
            if axes not in self._background_groups:
                self._background_groups[axes] = self._new_group(axes)
            return self._background_groups[axes]
        if axes not in self._groups:
            if self.size(axes) == dist.get_world_size() and not self._backend:
                self._groups[axes] = None
            elif len(axes) == 1:
                self._groups[axes] = self.device_mesh.get_group(axes[0])
            else:
                self._groups[axes] = self._new_group(axes)
        return self._groups[axes]

    def _new_group(self, axes: Axes) -> dist.ProcessGroup:
        members = rank_groups(self.shape, axes).tolist()
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups_by_enumeration(members, backend=self._backend)
        return group


def grid_for(shape: Shape, device: torch.device) -> Grid:
    """Groups are slow to make and are never freed, so models with one mesh share them."""
    return _grid(shape, device, dist.group.WORLD)


@functools.cache
def _grid(shape: Shape, device: torch.device, world: object) -> Grid:
    return Grid(shape, device)
