"""The search space of the `parallelism` option: meshes whose axes each do one kind of parallelism.

A stage's axes are dp, fsdp, cp and tp, from the outermost. Expert parallelism lies across them,
from the innermost, and cuts an axis in two if it needs only part of it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from costmodel.mesh import Mesh
from planner.graph.dag import Graph
from planner.graph.kinds import ATTENTIONS
from planner.options import DATA, FSDP, TENSOR, Degrees, Options, degrees_text
from planner.plan.parallelism import parallel_form
from planner.plan.program import PlanData
from planner.rules import factors_of
from planner.search.folding import FoldedGraph
from planner.search.spaces import ByAxis, Space
from planner.search.workload import SearchWorkload
from planner.sharding.baselines import CONTEXT, QUERY_TENSOR, AxisRole, axis_options
from planner.sharding.expert_splits import expert_splits
from planner.sharding.subdimensions import batch_rows

_LEAST_TOKENS = 4096  # of a sequence on one device, where the search chooses cp


@dataclass(frozen=True)
class DegreeMesh(Mesh):
    """Meshes of one shape differ if their axes do different things."""

    roles: tuple[AxisRole, ...]

    def __hash__(self) -> int:
        return hash(self.roles)


class Divisible(NamedTuple):
    """The sizes that degrees must divide. Each is 0 where the model doesn't have it."""

    samples: int
    heads: int
    kv_heads: int
    tokens: int
    experts: int

    @staticmethod
    def of(graph: Graph) -> "Divisible":
        pairs = [op.inputs[:2] for op in graph.ops if op.kind in ATTENTIONS]
        shapes = [(query.shape, key.shape) for query, key in pairs if query.rank == key.rank > 3]
        return Divisible(
            batch_rows(graph) or 1,
            math.gcd(*(query[-3] for query, _ in shapes)),
            math.gcd(*(key[-3] for _, key in shapes)),
            max((query[-2] for query, _ in shapes), default=0),
            math.gcd(*(factors_of(op).sizes[x.factor] for op, x in expert_splits(graph).items())),
        )


class DegreeSpace(Space):
    """The meshes that keep the fixed degrees. The others take their usual values, if any work."""

    def __init__(self, workload: SearchWorkload, cluster: Cluster, stages: Sequence[int]) -> None:
        options = workload.options
        super().__init__(workload, cluster, options.mesh_shape, stages)
        self._fixed, self._sizes = options.degrees, Divisible.of(workload.abridged.graph)
        self._conventions, self._tried_counts = options.conventions, workload.counts(stages=2)
        every = [(x, y) for x in (self._cluster, *self._deeper) for y in self._completed(x)]
        valid = [(stage, degrees) for stage, degrees in every if not self._obstacles(degrees)]
        if not valid:
            nearest = min((self._obstacles(degrees) for _, degrees in every), key=len)
            raise ShardwrightError(f"no plan for {options.fixed_text}: {' '.join(nearest)}")
        usual = [each for each in valid if self._shape or self._is_usual(*each)] or valid
        self._degrees = {self._mesh(stage, degrees): degrees for stage, degrees in usual}

    def tiers(self) -> Iterator[Sequence[Mesh]]:
        yield list(filter(self.counts, self._degrees))

    def allows(self, mesh: Mesh, count: int) -> bool:
        return count in self.counts(mesh)

    def counts(self, mesh: Mesh) -> list[int]:
        return self._counts(self._degrees[mesh])

    def _by_axis(self, folded: FoldedGraph, mesh: Mesh) -> ByAxis:
        assert isinstance(mesh, DegreeMesh)
        return lambda op: [axis_options(folded.analysis.subdims, op, x) for x in mesh.roles]

    def _counts(self, degrees: Degrees) -> list[int]:
        """Unless the count is fixed, one sample a rank is among them."""
        workload, own, samples = self.workload, self._conventions, self._sizes.samples
        counts, most = set(self._tried_counts), samples // _data_ranks(degrees)
        if not workload.options.micro_batches and not workload.demands:
            counts.add(most)
        found = (x for x in sorted(counts) if x >= workload.base.count and most % x == 0)
        return [count for count in found if not own or own.runs(degrees, count)]

    def _completed(self, stage: Cluster) -> Iterator[Degrees]:
        """Every way to fill in the degrees that aren't fixed, for a stage of these devices."""
        fixed, devices = self._fixed, stage.devices
        divisors = [each for each in range(1, devices + 1) if devices % each == 0]
        choices = ([fixed[x]] if x in fixed else divisors for x in ("tp", "cp", "fsdp"))
        eps = [fixed["ep"]] if "ep" in fixed else divisors if self._sizes.experts else [1]
        for tp, cp, fsdp in itertools.product(*choices):
            dp, rest = divmod(devices, tp * cp * fsdp)
            if not rest and fixed.get("dp", dp) == dp:
                found = {"dp": dp, "fsdp": fsdp, "tp": tp, "cp": cp}
                found["pp"] = self._whole.devices // devices
                yield from (found | {"ep": ep} for ep in eps)

    def _obstacles(self, degrees: Degrees) -> list[str]:
        """Why these degrees can't run, with a sentence for each cause."""
        sizes, count, found = self._sizes, self.workload.base.count, []
        tp, cp, ep, ranks = (*(degrees[x] for x in ("tp", "cp", "ep")), _data_ranks(degrees))
        if sizes.samples % (count * ranks):
            found.append(
                f"{ranks} data-parallel ranks (dp × fsdp) don't divide the batch's {sizes.samples} "
                f"samples{f' in {count} micro-batches' * (count > 1)}. Change either."
            )
        if sizes.heads % tp:
            found.append(f"tp={tp} doesn't divide the {sizes.heads} attention heads. Change it.")
        if cp > 1 and not sizes.tokens:
            found.append(f"cp={cp} splits attention's sequence, and none was found. Leave it out.")
        elif sizes.tokens % cp:
            found.append(f"cp={cp} doesn't divide the {sizes.tokens} tokens. Change either.")
        if ep > 1 and not sizes.experts:
            found.append(f"ep={ep} splits experts, and none were found. Leave it out.")
        elif sizes.experts % ep:
            found.append(f"ep={ep} doesn't divide the {sizes.experts} experts. Change it.")
        if own := self._conventions:
            found += own.obstacles(degrees)
        if own and not found and not self._counts(degrees):
            found.append(
                f"it can't split the batch into micro-batches that suit {degrees_text(degrees)}. "
                "Change the batch, the count of micro-batches or the degrees."
            )
        if self._shape and self._shape != (shape := self._mesh(self._cluster, degrees).shape):
            found.append(
                f"{degrees_text(degrees)} has the mesh {shape}, not {self._shape}. Leave out mesh."
            )
        return found

    def _is_usual(self, stage: Cluster, degrees: Degrees) -> bool:
        """Whether the degrees that aren't fixed have values that are worth a search."""
        sizes, per_node, devices = self._sizes, stage.devices_per_node, stage.devices
        dp, fsdp, tp, cp, ep = (degrees[x] for x in ("dp", "fsdp", "tp", "cp", "ep"))
        is_hsdp = degrees["pp"] == 1 and (devices // dp) % per_node == 0
        checks = {
            ("tp",): per_node % tp == 0 and sizes.kv_heads % tp == 0,
            ("cp",): cp == 1 or sizes.tokens >= cp * _LEAST_TOKENS,
            ("dp", "fsdp"): dp == 1 or fsdp == 1 or is_hsdp,
            ("ep",): ep == 1 or ep >= math.gcd(per_node, sizes.experts),
        }
        return all(holds or self._fixed.keys() & names for names, holds in checks.items())

    def _mesh(self, stage: Cluster, degrees: Degrees) -> Mesh:
        tp, left = degrees["tp"], degrees["ep"]
        by_kv_head = math.gcd(tp, self._sizes.kv_heads)
        sizes = {DATA: degrees["dp"], FSDP: degrees["fsdp"], CONTEXT: degrees["cp"]}
        sizes |= {TENSOR: by_kv_head, QUERY_TENSOR: tp // by_kv_head}
        # Unless ep covers tp, the experts are tensor parallel too, and ep begins outside that.
        tensor, others, across = (QUERY_TENSOR, TENSOR), (CONTEXT, FSDP, DATA), {}
        for word in (*others, *tensor) if left % tp else (*tensor, *others):
            across[word] = math.gcd(left, sizes[word])
            left //= across[word]
        halves = (
            AxisRole(word, part, splits_experts, bool(self._conventions))
            for word, size in sizes.items()
            for part, splits_experts in ((size // across[word], False), (across[word], True))
        )
        roles = tuple(x for x in halves if x.size > 1) or (AxisRole(DATA, 1),)
        return DegreeMesh(stage, tuple(x.size for x in roles), roles)


def check_degrees(plan: PlanData, options: Options) -> None:
    """Refuses a plan without the fixed degrees. Pins, or ops that can't be split, may cause one."""
    found = parallel_form(plan).degrees._asdict() if options.degrees else {}
    if others := {name: found[name] for name, n in options.degrees.items() if found[name] != n}:
        cause = "the pins" if options.pins else "the sizes of this model's ops"
        raise ShardwrightError(
            f"{options.fixed_text} can't hold with {cause}: the nearest plan has "
            f"{degrees_text(others)}. Change the degrees{' or the pins' * bool(options.pins)}."
        )


def _data_ranks(degrees: Degrees) -> int:
    return degrees["dp"] * degrees["fsdp"]
