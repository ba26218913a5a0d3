"""The search spaces: which meshes to try, and which strategies each op may take on them."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from costmodel.cluster import Cluster
from costmodel.layout import Shape
from costmodel.mesh import Mesh, distinct_meshes, mesh_shapes
from costmodel.pipeline import Pipeline
from planner.graph.dag import Op
from planner.graph.kinds import EXPERT
from planner.options import DATA, FSDP, TENSOR
from planner.rules import factors_of
from planner.search.candidates import CandidatePlan, allowed_virtual_stages
from planner.search.folding import FoldedGraph
from planner.search.problem import ShardingProblem
from planner.search.workload import SearchWorkload
from planner.sharding.baselines import baseline_options, divides_batch, divides_experts
from planner.sharding.pins import serves_pin
from planner.sharding.strategies import REPLICATED, Option, Strategy, routed_options
from planner.sharding.subdimensions import batch_rows, spread

# On three axes or more, ops keep all their options only while that gives so few strategies.
_MOST_STRATEGIES = 4000
_MOST_FINER_MESHES = 3
_ACROSS_SAMPLES = DATA, FSDP, EXPERT  # what a block may do on the outer axis of a deeper pipeline

ByAxis = Callable[[Op], Sequence[Sequence[Option]] | None]  # an op's options; None for all


class Space(abc.ABC):
    """A mesh here is that of one pipeline stage. `stages` has the allowed counts, lowest first."""

    def __init__(
        self, workload: SearchWorkload, cluster: Cluster, shape: Shape | None, stages: Sequence[int]
    ) -> None:
        self.workload, self._whole, self._shape = workload, cluster, shape
        self._cluster, *self._deeper = (Pipeline(cluster, n).stage_cluster for n in stages)
        self.problem = functools.cache(self._problem)
        self.blocked: Op | None = None  # the last op that had no strategy on a mesh

    @abc.abstractmethod
    def tiers(self) -> Iterator[Sequence[Mesh]]:
        """The meshes for the fewest stages. A later tier is for when no earlier one has a plan."""

    def deeper(self) -> list[Mesh]:
        """The meshes for pipelines of more stages, if those must beat the tiers by a margin."""
        return []

    def finer(self, best: CandidatePlan) -> Sequence[Mesh]:
        """Meshes of more axes that may improve on the best plan."""
        return ()

    @abc.abstractmethod
    def allows(self, mesh: Mesh, count: int) -> bool:
        """Whether `count` micro-batches may run on this mesh."""

    @abc.abstractmethod
    def _by_axis(self, folded: FoldedGraph, mesh: Mesh) -> ByAxis: ...

    def pipeline(self, mesh: Mesh) -> Pipeline:
        return self.pipelines(mesh)[0]

    def pipelines(self, mesh: Mesh) -> list[Pipeline]:
        """One for each allowed schedule. The interleaved one has the most virtual stages."""
        stages = self._whole.devices // mesh.cluster.devices
        counts = allowed_virtual_stages(self.workload, stages)
        ends = counts[:1] * (counts[0] == 1) + counts[-1:]
        return [Pipeline(self._whole, stages, count) for count in dict.fromkeys(ends)]

    def counts(self, mesh: Mesh) -> list[int]:
        """The counts of micro-batches to try on this mesh, the lowest first."""
        return [n for n in self.workload.counts(self.pipeline(mesh).stages) if self.allows(mesh, n)]

    def _is_highest(self, mesh: Mesh, count: int) -> bool:
        return count == self.workload.counts(self.pipeline(mesh).stages)[-1]

    def _problem(self, mesh: Mesh, count: int) -> ShardingProblem | None:
        folded = self.workload.folded(count)
        analysis, demands, by_axis = folded.analysis, folded.demands, self._by_axis(folded, mesh)
        candidates: list[tuple[Strategy, ...]] = []
        for op, *_ in folded.nodes:
            allowed = None if op in demands else by_axis(op)
            found = analysis.candidates(op, mesh, demands, allowed)
            if allowed and not found:  # each axis has an option, but they don't go together
                found = analysis.candidates(op, mesh, demands, [(*o, REPLICATED) for o in allowed])
            if not found:
                self.blocked = op
                return None
            candidates.append(found)
        return ShardingProblem(self.workload, count, self.pipeline(mesh), mesh, candidates)


class BaselineSpace(Space):
    """A hand-written parallelism such as fsdp+tensor: one of the `words` for each mesh axis.

    If it `is_usual`, tensor parallelism never leaves a node.
    """

    def __init__(
        self,
        workload: SearchWorkload,
        cluster: Cluster,
        words: tuple[str, ...],
        shape: Shape | None = None,
        stages: Sequence[int] = (1,),
        *,
        is_usual: bool = False,
    ) -> None:
        super().__init__(workload, cluster, shape, stages)
        self._words, self._is_usual = words, is_usual
        self._of_a_stage = functools.cache(self._stage_meshes)
        if shape or stages[0] == 1:
            shapes = [shape] if shape else mesh_shapes(cluster.devices, len(words))
            self.meshes = [Mesh(self._cluster, shape) for shape in shapes]
        else:
            self.meshes = self._of_a_stage(self._cluster)

    def tiers(self) -> Iterator[Sequence[Mesh]]:
        deeper = [mesh for each in self._deeper for mesh in self._of_a_stage(each)]
        yield list(filter(self.counts, self._allowed(self.meshes + deeper)))

    def allows(self, mesh: Mesh, count: int) -> bool:
        """Unless more is fixed, a pipeline has only the tensor parallelism that its count needs."""
        is_free = self._deeper and TENSOR in self._words and not self.workload.demands
        if is_free and not self._is_highest(mesh, count):
            valid = (x for x in self._of_a_stage(mesh.cluster) if self._divides(x, count))
            return mesh == max(valid, key=lambda x: x.shape, default=None)
        return self._divides(mesh, count)

    def finer(self, best: CandidatePlan) -> Sequence[Mesh]:
        mesh, count = best.problem.mesh, best.problem.count
        others = self._allowed(self._of_a_stage(mesh.cluster)) if best.balance else ()
        return [x for x in others if not self.allows(x, count) and self._divides(x, count)]

    def _divides(self, mesh: Mesh, count: int) -> bool:
        graph, words, shape = self.workload.base.graph, self._words, mesh.shape
        return divides_batch(graph, count, words, shape) and divides_experts(graph, words, shape)

    def _allowed(self, meshes: Sequence[Mesh]) -> list[Mesh]:
        usual = filter(self._has_tensor_in_a_node, meshes) if self._is_usual else meshes
        return [mesh for mesh in usual if self._divides(mesh, self.workload.base.count)]

    def _has_tensor_in_a_node(self, mesh: Mesh) -> bool:
        axes = tuple(axis for axis, word in enumerate(self._words) if word == TENSOR)
        return not axes or mesh.nodes_spanned(axes) == 1

    def _stage_meshes(self, cluster: Cluster) -> list[Mesh]:
        """An axis may have one device. Tensor parallelism stays inside a node if it can.

        The usual expert parallelism takes a node, or as many devices as it can.
        """
        shapes = itertools.product(_divisors(cluster.devices), repeat=len(self._words))
        meshes = [Mesh(cluster, shape) for shape in shapes if math.prod(shape) == cluster.devices]
        if self._is_usual and self._words[-1] == EXPERT:
            valid = [mesh for mesh in self._allowed(meshes) if mesh.shape[-1] > 1]
            in_a_node = [mesh for mesh in valid if mesh.nodes_spanned((1,)) == 1]
            return list(dict.fromkeys(valid[:1] + in_a_node[:1]))
        return self._allowed(list(filter(self._has_tensor_in_a_node, meshes))) or meshes

    def _by_axis(self, folded: FoldedGraph, mesh: Mesh) -> ByAxis:
        subdims, axes = folded.analysis.subdims, list(zip(self._words, mesh.shape, strict=True))
        return lambda op: [baseline_options(subdims, op, word, size) for word, size in axes]


class FullSpace(Space):
    """Every strategy of every op.

    On three axes that is too many for a large graph, whose ops then combine only splits by batch,
    by head, for pins, and those that the `guides` gave them.
    """

    def __init__(
        self,
        workload: SearchWorkload,
        cluster: Cluster,
        shape: Shape | None = None,
        stages: Sequence[int] = (1,),
        guides: Sequence[CandidatePlan] = (),
    ) -> None:
        super().__init__(workload, cluster, shape, stages)
        self._guides = list(guides)

    def tiers(self) -> Iterator[Sequence[Mesh]]:
        """Up to two axes, unless pins or the given mesh need more."""
        if self._shape:
            yield [Mesh(self._cluster, self._shape)]
            return
        yield distinct_meshes(self._cluster, 1) + distinct_meshes(self._cluster, 2)
        for axes in range(3, self._cluster.devices.bit_length()):
            yield distinct_meshes(self._cluster, axes)

    def deeper(self) -> list[Mesh]:
        meshes = (mesh for cluster in self._deeper for mesh in self._of_a_stage(cluster))
        return [mesh for mesh in meshes if self.counts(mesh)]

    def finer(self, best: CandidatePlan) -> Sequence[Mesh]:
        """The three-axis meshes that keep most of the best mesh's groups. `best` guides them.

        Where a second axis gained nothing, a third isn't tried. For a pipeline, they are the other
        meshes of its stages.
        """
        mesh, count = best.problem.mesh, best.problem.count
        if best.balance:
            others = self._of_a_stage(mesh.cluster) if mesh.cluster in self._deeper else []
            return [x for x in others if not self.allows(x, count) and self._divides(x, count)]

        def borders(shape: Shape) -> set[int]:
            return {math.prod(shape[:axis]) for axis in range(len(shape))}

        self._guides.append(best)
        coarse = best.problem.mesh.shape
        meshes = [] if self._shape or len(coarse) != 2 else distinct_meshes(self._cluster, 3)
        meshes.sort(key=lambda mesh: len(borders(coarse) - borders(mesh.shape)))
        return meshes[:_MOST_FINER_MESHES]

    def allows(self, mesh: Mesh, count: int) -> bool:
        """A deeper pipeline has one mesh for each count but the highest.

        Its inner axis is the smallest that lets a micro-batch's samples divide over the outer one.
        If they divide over all of the stage's devices, it is the largest that leaves two axes.
        """
        stage, samples = mesh.cluster, (batch_rows(self.workload.base.graph) or 1) // count
        if stage not in self._deeper or self._is_highest(mesh, count):
            return self._divides(mesh, count)
        meshes = self._of_a_stage(stage)
        if samples % stage.devices == 0:
            return mesh == max(meshes, key=lambda x: (len(x.shape), x.shape[-1]))
        return mesh == next((x for x in meshes if self._divides(x, count)), None)

    def _of_a_stage(self, stage: Cluster) -> list[Mesh]:
        """With an outer axis for the batch, and an inner one inside a node, the smallest first."""
        inners = _divisors(stage.devices_per_node)[1:] or [1]
        shapes = ((stage.devices // inner, inner) for inner in inners)
        return [Mesh(stage, tuple(n for n in shape if n > 1) or (1,)) for shape in shapes]

    def _divides(self, mesh: Mesh, count: int) -> bool:
        """In a pipeline, a micro-batch's samples must divide over the outer of several axes."""
        if self._whole.devices == mesh.cluster.devices or count == self.workload.base.count:
            return True
        rows = batch_rows(self.workload.base.graph) or 1
        outer = mesh.shape[0] if len(mesh.shape) > 1 or mesh.cluster.nodes > 1 else 1
        return rows // count % math.gcd(rows, outer) == 0

    def _by_axis(self, folded: FoldedGraph, mesh: Mesh) -> ByAxis:
        demands, axes, subdims = folded.demands, len(mesh.shape), folded.analysis.subdims
        options, outer = subdims.options, mesh.shape[0]
        samples = (batch_rows(self.workload.base.graph) or 1) // folded.count
        if mesh.cluster in self._deeper and axes == 2 and samples % outer == 0:

            def across_samples(op: Op) -> list[Sequence[Option]] | None:
                if len(folded.nodes[folded.node_of[op]]) == 1:  # it is in no repeated block
                    return None
                usual = (baseline_options(subdims, op, word, outer) for word in _ACROSS_SAMPLES)
                return [list(dict.fromkeys(itertools.chain(*usual))), options[op]]

            return across_samples
        if axes < 3 or sum(len(options[op]) ** axes for op, *_ in folded.nodes) <= _MOST_STRATEGIES:
            return lambda op: None
        seeds = [
            (op, option)
            for op in demands
            for option in options[op]
            if option.factor and serves_pin(op, option, demands[op])
        ]
        for_pins = spread(folded.graph, seeds)
        guides = (x.assignment.strategies for x in self._guides if x.problem.count == folded.count)
        chosen = [{op.name: strategy for op, strategy in each.items()} for each in guides]

        def by_axis(op: Op) -> list[list[Option]]:
            used = {REPLICATED, *for_pins[op], *subdims.batch[op], *subdims.heads[op]}
            used.update(option for by_name in chosen for option in by_name[op.name].options)
            used.update(routed_options(factors_of(op), used))
            return [[option for option in options[op] if option in used]] * axes

        return by_axis


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
