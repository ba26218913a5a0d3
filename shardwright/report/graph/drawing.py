"""Lays a diagram out with graphlay, a layered (Sugiyama) graph layout."""

from typing import Any

import graphlay

from shardwright.report.graph.diagram import BOX, CALLS, FOLDER, Diagram, Node
from shardwright.report.graph.tangles import layers_crossed

# In pixels, after the type sizes in graph.css. Text that still doesn't fit is cut short there.
_TITLE_LETTER, _SMALL_LETTER = 7.3, 6.6
_WIDEST, _MARGIN = 350, 24
_MOST_SPOTS_FOR_CARE = 400  # a node takes one, and an arrow one in each layer that it crosses
_OPTIONS = {
    "direction": "topbottom",
    "spacing": {"layer_gap": 24, "node_gap": 18, "dummy_gap": 12, "port_gap": 12, "stub": 8},
}


def drawing(diagram: Diagram) -> dict[str, Any]:
    """The diagram as JSON, with each node's box and each arrow's points in pixels."""
    graph = graphlay.Graph()
    sizes = [_size(node) for node in diagram.nodes]
    for width, height in sizes:
        graph.node(width=width, height=height)
    for arrow in diagram.arrows:
        graph.edge(arrow.source, arrow.target)
    crossed = layers_crossed((arrow.source, arrow.target) for arrow in diagram.arrows)
    effort = "balanced" if len(sizes) + sum(crossed.values()) <= _MOST_SPOTS_FOR_CARE else "fast"
    placed = graphlay.layout(graph, options={**_OPTIONS, "effort": effort})

    def point(at: dict[str, float]) -> tuple[int, int]:
        x, y = (round(at[axis] - placed.bounds["min"][axis]) + _MARGIN for axis in "xy")
        return x, y

    nodes = []
    for node, (width, height), spot in zip(diagram.nodes, sizes, placed.nodes, strict=True):
        x, y = point(spot["center"])
        nodes.append({**node._asdict(), "box": (x - width // 2, y - height // 2, width, height)})
    right, bottom = point(placed.bounds["max"])
    return {
        "size": (right + _MARGIN, bottom + _MARGIN),
        "nodes": nodes,
        "arrows": [
            {**arrow._asdict(), "points": [point(at) for at in route["points"]]}
            for arrow, route in zip(diagram.arrows, placed.edges, strict=True)
        ],
    }


def _size(node: Node) -> tuple[int, int]:
    """A node's width and height in pixels, estimated from the length of its text."""
    chips = sum(len(word) * _SMALL_LETTER + 14 for word in node.splits)
    first = len(node.title) * _TITLE_LETTER + len(node.time) * _SMALL_LETTER + 36
    calls = max((len(" ".join(call)) * _SMALL_LETTER + 28 for call in node.calls), default=0)
    if node.type == BOX:
        second = chips + len(node.note) * _SMALL_LETTER + 40
        width, height = min(max(first, second, calls), _WIDEST), 48 + 18 * len(node.calls)
    elif node.type == FOLDER:
        width, height = min(max(first + 20, len(node.note) * _SMALL_LETTER, 240), _WIDEST), 72
        height += 16 * int(len(node.note) * _SMALL_LETTER // (width - 24))
    elif node.type == CALLS:
        width, height = calls + 26 * (node.copies > 1), 4 + 18 * len(node.calls)
    else:
        width, height = 210, 24
    return 2 * round(width / 2), height
