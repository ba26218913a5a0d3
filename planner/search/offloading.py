"""Says when CPU offload is worth a search of its own, and whether the host has room for it.

Offload makes a step longer by its copies and by a slower optimizer. All that it buys is room on the
device. So it can only win if the same plans, given that room, are faster by more than that.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

from costmodel import host
from costmodel.cluster import Cluster
from costmodel.memory import OPTIMIZERS
from costmodel.mesh import Mesh
from planner.options import RANDOM, Options
from planner.rewrites.offload import can_offload, uploaded_dtype
from planner.search.candidates import TIE, CandidatePlan
from planner.search.workload import SearchWorkload
from planner.sharding.pricing import price

_SHARE_OF_RANDOM_PLANS = 0.25
_MOST_MESHES = 2  # that are searched again with offload


class Trade(NamedTuple):
    """What offload changes for one rank, when every parameter is sharded over all devices."""

    added_s: float
    freed_bytes: int
    host_bytes: int


def is_searched(options: Options, cluster: Cluster) -> bool:
    """A CPU rank is its own host, so it has nothing to gain."""
    return options.offload is None and cluster.device.kind != "cpu"


def is_drawn(options: Options, cluster: Cluster) -> bool:
    """Whether a random plan tries offload first."""
    draw = random.Random(f"offload {options.seed or 0}").random()
    return (
        options.mode == RANDOM and is_searched(options, cluster) and draw < _SHARE_OF_RANDOM_PLANS
    )


def has_room(cluster: Cluster, host_bytes: int) -> bool:
    return cluster.device.kind == "cpu" or host_bytes <= host.usable_bytes(cluster.device)


def trade(workload: SearchWorkload, cluster: Cluster) -> Trade:
    """For a workload with nothing offloaded."""
    analysis, alone, devices = workload.base.analysis, Mesh.of_one(cluster), cluster.devices
    optimizer, added_s, freed_bytes, host_bytes = OPTIMIZERS[analysis.optimizer], 0.0, 0, 0
    for op, copies in workload.base.copies.items():
        if can_offload(analysis.graph, op):
            whole = analysis.candidates(op, alone, {})[0]
            cost = price(analysis.cost_keys[op], whole, alone, analysis.optimizer)
            size = cost.memory.parameter_bytes
            copy_bytes = op.output.elements * uploaded_dtype(analysis.graph, op).itemsize
            there = host.offloaded(
                cluster.device, optimizer, size // devices, copy_bytes // devices
            )
            added_s += copies * (there.optimizer_s + there.transfer_s - cost.optimizer_s / devices)
            freed_bytes += copies * (cost.memory.total_bytes + optimizer.temporaries * size)
            host_bytes += copies * (2 + optimizer.states + optimizer.temporaries) * size
    return Trade(added_s, freed_bytes // devices, host_bytes // devices)


def promising_meshes(candidates: Sequence[CandidatePlan], cluster: Cluster) -> list[Mesh]:
    """Of the best few candidates, the meshes on which offload could beat them all.

    A candidate gains at most its price of memory for each byte that is freed. That price doesn't
    show what fewer micro-batches would gain.
    """
    best, *_ = ranked = sorted(candidates, key=lambda each: each.rank)
    workload = best.problem.workload
    added_s, freed_bytes, host_bytes = trade(workload, cluster)
    to_beat_s = best.time_s / (1 + TIE) - added_s
    floor_s = workload.serial(cluster).time_s / cluster.devices
    if not freed_bytes or to_beat_s <= floor_s or not has_room(cluster, host_bytes):
        return []
    meshes = (
        each.problem.mesh
        for each in ranked
        if each.time_s - each.s_per_byte * freed_bytes < to_beat_s
        or (each is best and each.problem.count > workload.base.count and not each.balance)
    )
    return list(dict.fromkeys(meshes))[:_MOST_MESHES]
