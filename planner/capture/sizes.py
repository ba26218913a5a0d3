"""The graphs of one trace: one for each batch shape and mask pattern."""

import functools
from collections.abc import Sequence

import torch

from costmodel.layout import Shape
from planner.capture.balancing import with_terms_beside_layers
from planner.capture.convert import convert
from planner.capture.experts import fuse_experts
from planner.capture.export import Trace
from planner.capture.masks import MaskReader, Pattern, simplify_attention
from planner.graph import Graph

_MOST_SHAPES = 256


class Sized:
    """A trace at one set of batch sizes."""

    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.trace, self.general, self.masks = trace, graph, MaskReader(graph)
        self._graphs: dict[tuple[Pattern, ...], Graph] = {}

    def graph(self, tensors: Sequence[torch.Tensor | None]) -> Graph:
        """The graph for a global batch with these contents, where they are known."""
        patterns = self.masks.patterns(tensors)
        if patterns not in self._graphs:
            by_mask = dict(zip(self.masks.masks, patterns, strict=True))
            self._graphs[patterns] = simplify_attention(self.general, by_mask)
        return self._graphs[patterns]


class Sizes:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.at = functools.lru_cache(_MOST_SHAPES)(self._sized)

    def _sized(self, shapes: tuple[Shape, ...]) -> Sized | None:
        """None if the trace doesn't hold at these shapes."""
        bindings = self._trace.bind(shapes)
        if bindings is None:
            return None
        graph = fuse_experts(convert(self._trace, bindings))
        return Sized(self._trace, with_terms_beside_layers(graph))
