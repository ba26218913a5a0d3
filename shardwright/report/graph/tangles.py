"""Finds the arrows that are too long or too crowded to route.

The time of a layout grows steeply with the layers that arrows cross, and with the arrows at one
node. An unrolled loop, whose weight feeds each of 400 steps, would take minutes and draw a thicket.
"""

from collections import defaultdict
from collections.abc import Iterable

import networkx as nx

Ends = tuple[int, int]

_MOST_LAYERS_CROSSED = 600  # by all the arrows of one picture
_MOST_ARROWS_A_SIDE = 64


def layers_crossed(arrows: Iterable[Ends]) -> dict[Ends, int]:
    """Estimates how many layers of the layout each (source, target) arrow passes through.

    Folded blocks can make cycles. The arrow that closes one is taken to run upwards.
    """
    graph = nx.DiGraph(list(arrows))
    order = list(nx.dfs_postorder_nodes(graph))[::-1]
    layer: dict[int, int] = {}
    for node in order:
        layer[node] = 1 + max((layer[n] for n in graph.pred[node] if n in layer), default=0)
    for node in reversed(order):  # a weight or a mask sinks to its first use
        below = [layer[n] for n in graph.succ[node] if layer[n] > layer[node]]
        if below and len(below) >= len(graph.pred[node]):
            layer[node] = min(below) - 1
    return {(a, b): max(0, abs(layer[b] - layer[a]) - 1) for a, b in graph.edges}


def tangled(arrows: Iterable[Ends]) -> set[Ends]:
    """The arrows to leave undrawn: all but one of a large fan, then the longest. Usually none."""
    crossed = layers_crossed(arrows)
    shortest_first = sorted(crossed, key=crossed.__getitem__)
    sides = defaultdict(list)
    for ends in shortest_first:
        for side in enumerate(ends):
            sides[side].append(ends)
    found = {ends for fan in sides.values() if len(fan) > _MOST_ARROWS_A_SIDE for ends in fan[1:]}
    total = 0
    for ends in shortest_first:
        total += 0 if ends in found else crossed[ends]
        if total > _MOST_LAYERS_CROSSED:  # equally long ones all go, so that like looks like
            return found | {other for other in crossed if crossed[other] >= crossed[ends]}
    return found
