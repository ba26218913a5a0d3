"""The time of a collective: a latency, plus its bytes over the slowest link that it crosses."""

import functools
import math
from dataclasses import dataclass

from costmodel.compute import copy_s_per_byte
from costmodel.layout import Axes
from costmodel.mesh import Mesh

ALL_REDUCE = "all_reduce"
ALL_GATHER = "all_gather"
REDUCE_SCATTER = "reduce_scatter"
ALL_TO_ALL = "all_to_all"
KINDS = (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, "send")


@dataclass(frozen=True)
class Collective:
    """One call. `bytes` is the larger of one device's input and output."""

    kind: str
    axes: Axes
    bytes: int
    time_s: float
    backward: bool


def collective(mesh: Mesh, kind: str, axes: Axes, size: int, backward: bool = False) -> Collective:
    latency_s, s_per_byte = collective_rate(mesh, kind, axes)
    return Collective(kind, axes, size, latency_s + size * s_per_byte, backward)


@functools.lru_cache(maxsize=4096)
def collective_rate(mesh: Mesh, kind: str, axes: Axes) -> tuple[float, float]:
    """The latency and the seconds per byte, with one local copy to pack the buffer."""
    cluster = mesh.cluster
    devices, nodes = mesh.size(axes), mesh.nodes_spanned(axes)
    per_node = devices / nodes
    inside = cluster.intra_node
    between = cluster.inter_node if cluster.inter_node and nodes > 1 else inside

    # Small messages travel by trees, not around the ring.
    latency_s = inside.latency_s * math.log2(per_node) + between.latency_s * math.log2(nodes)
    if kind == ALL_TO_ALL:
        s_per_byte = max(
            (per_node - 1) / devices / inside.bandwidth_bytes_per_s,
            (devices - per_node) / devices / between.bandwidth_bytes_per_s,
        )
    else:
        # NCCL's rings leave a node by each of the group's network links, and its all-reduce sums
        # inside the nodes first. gloo has one ring, which knows nothing of nodes.
        passed_on = (devices - 1) / devices
        crossing = passed_on if cluster.device.kind == "cpu" else passed_on / per_node
        if kind == ALL_REDUCE and cluster.device.kind != "cpu":
            crossing = (nodes - 1) / nodes / per_node
        s_per_byte = max(
            passed_on / inside.bandwidth_bytes_per_s, crossing / between.bandwidth_bytes_per_s
        )
    # gloo runs a reduce-scatter as an all-reduce.
    both_ways = kind == ALL_REDUCE or (kind == REDUCE_SCATTER and cluster.device.kind == "cpu")
    passes = 2 if both_ways else 1
    return (
        cluster.device.launch_s + passes * latency_s,
        copy_s_per_byte(cluster.device) + passes * s_per_byte,
    )
