"""The model as the search sees it: abridged and folded, at each count of micro-batches."""

import functools
from collections.abc import Mapping, Sequence

from costmodel.cluster import Cluster
from costmodel.communicators import Communicator, communicator_bytes
from costmodel.layout import Shape
from costmodel.pipeline import Pipeline
from planner.graph.dag import Graph, Op
from planner.options import Options
from planner.pipeline.chain import SegmentChain, cut_points
from planner.rewrites.abridging import Abridged, Twin
from planner.rewrites.fusion import with_fusion
from planner.rewrites.micro_batches import SamplesInteract, split_micro_batches
from planner.search.checkpointing import Level, levels
from planner.search.coefficients import ACCUMULATE, KEEP, RESHARD
from planner.search.floors import Floors, SerialStep
from planner.search.folding import FoldedGraph
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.pins import Demands, demands_in, divide_evenly
from planner.sharding.subdimensions import batch_rows

_MOST_MICRO_BATCHES = 64  # that the search tries by itself
_MOST_IN_A_PIPELINE = 512


class UnlikeTwins(Exception):
    """Splitting into micro-batches rewrote a block differently from the one that stands for it."""


class SearchWorkload:
    """Builds each form of the graph when it is first asked for, and keeps it.

    `overlaps` says if collectives overlap with compute. Given `cuts`, pipelines use only those.
    """

    def __init__(
        self,
        abridged: Abridged,
        options: Options,
        demands: Demands,
        overlaps: bool,
        cuts: tuple[int, ...] = (),
    ) -> None:
        self.abridged, self.options = abridged, options
        self.demands, self._overlaps = demands, overlaps
        graph, fixed = abridged.graph, options.recompute
        self.levels: Sequence[Level] = (fixed,) if fixed else levels(graph, abridged.copies(graph))
        if options.conventions:
            self.levels = options.conventions.levels
        self._split = functools.cache(functools.partial(split_micro_batches, abridged.graph))
        self.can_split = functools.cache(self._can_split)
        self._keeps_pins = functools.cache(self._pins_divide)
        self.folded, self.whole = functools.cache(self._folded), functools.cache(self._whole)
        self._by_stages = functools.cache(self._counts)
        chain = functools.cache(functools.partial(SegmentChain, abridged))
        self.chain = functools.cache(
            lambda stages: chain(cuts or cut_points(abridged.whole, stages))
        )
        least = options.conventions.least_micro_batches if options.conventions else 1
        self.base = self.folded(options.micro_batches or least)  # at the lowest count
        self.serial = functools.cache(functools.partial(SerialStep.of, self.base))
        self.floors = Floors(self.serial, self.chain_for)

    def counts(self, stages: int = 1) -> list[int]:
        return self._by_stages(min(stages, 2))

    def _counts(self, stages: int) -> list[int]:
        """The counts of micro-batches to try: divisors that pins allow, thinned where they crowd.

        A pipeline's may include some that fail `can_split`, which is too slow to ask of them all.
        """
        if self.options.micro_batches:
            return [self.options.micro_batches]
        rows, counts = batch_rows(self.abridged.graph) or 1, [1]
        most = _MOST_IN_A_PIPELINE if stages > 1 else _MOST_MICRO_BATCHES
        for count in range(2, min(rows, most) + 1):
            is_apart = 2 * count >= 3 * counts[-1] or count & (count - 1) == 0
            if rows % count == 0 and is_apart and self._keeps_pins(count):
                counts.append(count)
        return counts if stages > 1 else list(filter(self.can_split, counts))

    def fixed_policies(self, stages: int) -> tuple[int, int] | None:
        """Another framework's policy for resharded activations, and for weights."""
        if not (own := self.options.conventions):
            return None
        zero_stage = 1 if stages > 1 else own.zero_stage
        return RESHARD if own.regathers else KEEP, (ACCUMULATE, KEEP, RESHARD)[zero_stage - 1]

    def reserved_bytes(self, used: Sequence[Communicator], cluster: Cluster, mesh: Shape) -> int:
        """What NCCL's communicators take off the memory limit. A user's cap counts only tensors."""
        return 0 if self.options.memory else communicator_bytes(used, cluster, mesh)

    def chain_for(self, pipeline: Pipeline) -> SegmentChain:
        """That of its stages, unless its virtual stages need finer cuts."""
        chain = self.chain(pipeline.stages)
        return chain if chain.segments >= pipeline.depth else self.chain(pipeline.depth)

    def _can_split(self, count: int) -> bool:
        """A model that pairs its samples, say, allows some counts and not others."""
        try:
            self._split(count)
        except SamplesInteract:
            return False
        return True

    def _pins_divide(self, count: int) -> bool:
        if not self.demands:
            return True
        return self.can_split(count) and divide_evenly(demands_in(self._split(count), self.demands))

    def _as_run(self, graph: Graph) -> Graph:
        return with_fusion(graph) if self.options.compile else graph

    def _folded(self, count: int) -> FoldedGraph:
        graph = self._as_run(self._split(count))
        analysis = GraphAnalysis(graph, self.options.optimizer, self.options.alltoall)
        copies, demands = self.abridged.copies(graph), demands_in(graph, self.demands)
        return FoldedGraph(analysis, copies, self.levels, demands, self._overlaps)

    def _whole(self, count: int) -> tuple[GraphAnalysis, Mapping[Op, Twin]]:
        """The unabridged graph, and for each of its ops the abridged op that stands for it."""
        abridged, short = self.abridged, self.folded(count).analysis
        if abridged.graph is abridged.whole:
            return short, {op: Twin(op, 0) for op in short.graph.ops}
        graph = self._as_run(split_micro_batches(abridged.whole, count))
        if (twins := abridged.twins(graph, short.graph)) is None:
            raise UnlikeTwins
        return GraphAnalysis(graph, short.optimizer, short.alltoall), twins
