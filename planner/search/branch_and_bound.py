"""Best-first branch and bound over meshes, pipeline stages and counts of micro-batches.

A branch is one mesh with one count and one schedule. The branch with the lowest bound gets one more
round of its Lagrangian, and once that has converged, a plan is recovered from it. Without a
pipeline, a higher count is opened only when the one before lacks memory.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from planner.search.candidates import TIE, CandidatePlan, estimate
from planner.search.coefficients import estimated_bytes
from planner.search.lagrangian import Lagrangian, pipeline_bound_s, time_multipliers
from planner.search.primal_recovery import leanest, recover
from planner.search.spaces import Space
from planner.solver import Deadline

NOTICEABLE = 1e-6  # a later plan must be faster by this share
_WORTHWHILE = 0.002  # the gain that a branch must promise
_WORTH_A_PIPELINE = 0.05  # over a plan with none: its bound leaves out that cuts are uneven
_MOST_UNEVENNESS = 1.15  # that one pipeline's cuts are taken to foretell for the deeper ones
_MOST_SHORTFALL = 1.01  # of the best plan behind its branch's estimate, that others are excused
_MOST_RECOVERED = 4  # branches, once a plan fits
_MOST_FRUITLESS = 8  # and while none does
_MOST_SMALLEST = 2  # branches whose leanest plans are tried when nothing else fits
_WIDE_GAP = 0.025  # beyond which a branch that can't win still gets rounds, for the bound's sake
_MOST_DOUBT = 1.25  # how far behind its bound an estimate may put a branch

Reporter = Callable[[CandidatePlan | None, float], None]  # takes the best plan and the bound


@dataclass(frozen=True)
class Explored:
    """`best` is the fastest candidate that fits, or else the smallest; None if there is none."""

    best: CandidatePlan | None
    candidates: tuple[CandidatePlan, ...]
    bound_s: float


def branch_and_bound(
    space: Space,
    limit_bytes: int,
    deadline: Deadline,
    seeds: Sequence[CandidatePlan] = (),
    report: Reporter = lambda best, bound_s: None,
) -> Explored:
    """Searches `space`, with `seeds` as the plans to beat. It overruns only until a plan fits."""
    tree = _Tree(space, limit_bytes, deadline, report, seeds)
    pipelines = tree.open(space.deeper())  # now, so that the bound covers them from the start
    for meshes in space.tiers():
        tree.explore(tree.open(meshes))
        if tree.feasible or tree.fits:
            break
    tree.explore(pipelines)
    if not tree.fits:
        tree.start_from_smallest()
    found, best = tree.explored(), tree.best
    if best and best.fits and not (best.balance and best in seeds):  # whose own search did this
        tree.explore(tree.open(space.finer(best), best.problem.count), TIE)
        if tree.best and tree.best.rank.beats(best.rank, TIE):
            return tree.explored()
    return found


def explore_meshes(
    space: Space, meshes: Sequence[Mesh], rival: CandidatePlan, deadline: Deadline
) -> Explored:
    """Searches only these meshes of `space`, for a plan that is clearly faster than `rival`."""
    tree = _Tree(space, rival.limit_bytes, deadline, lambda best, bound_s: None, [rival])
    tree.explore(tree.open(meshes), TIE)
    return tree.explored()


def smallest(
    space: Space, meshes: Sequence[Mesh], limit_bytes: int, deadline: Deadline
) -> Iterator[CandidatePlan]:
    """The few plans on these meshes that need the least memory.

    Each mesh's lowest count is tried beside its highest, as micro-batches keep all gradients live.
    """
    sizes: dict[tuple[Mesh, int], float] = {}
    for mesh in meshes:
        if problem := space.problem(mesh, space.workload.base.count):
            first, *others = filter(space.workload.can_split, space.counts(mesh))
            for counts in [first], others[::-1]:
                for count in counts:
                    if found := leanest(problem, count, deadline):
                        sizes[mesh, count] = found[1]
                        break
    branches = sorted(sizes, key=lambda branch: (float(f"{sizes[branch]:.3g}"), branch[1]))
    problems = filter(None, itertools.starmap(space.problem, branches))
    for problem in itertools.islice(problems, _MOST_SMALLEST):
        if found := leanest(problem, problem.count, deadline):
            yield estimate(problem, found[0], time_multipliers(problem), limit_bytes)


@dataclass(eq=False)
class _Branch:
    mesh: Mesh
    pipeline: Pipeline  # an interleaved one stands for all lower counts of virtual stages too
    count: int
    priced_count: int  # of the graph that bounds it first, but for what grows with the count
    bound_s: float
    opens_next: bool  # whether the mesh's next count is yet to be opened
    free_bound_s: float = 0.0  # with unlimited memory, which holds for all higher counts
    is_bounded: bool = False  # whether its Lagrangian has converged
    hope_s: float = 0.0  # the best time that its work so far still promises
    work: Iterator[float] = field(init=False)


class _Tree:
    """The state of the search: the branches with work left, and the best plan so far."""

    def __init__(
        self,
        space: Space,
        limit_bytes: int,
        deadline: Deadline,
        report: Reporter,
        seeds: Sequence[CandidatePlan],
    ) -> None:
        self._space, self._workload = space, space.workload
        self._limit_bytes, self._deadline, self._report = limit_bytes, deadline, report
        self.best: CandidatePlan | None = None
        self.candidates: list[CandidatePlan] = []
        self.feasible: list[Mesh] = []  # that have any plan, whether or not it fits
        self._hopes: dict[CandidatePlan, float] = {}
        self._warm_starts: dict[int, Lagrangian] = {}  # the last pipeline's, by its inner axis
        self._unevenness: dict[Pipeline, float] = {}  # a plan's time over that of even cuts
        self._branches: list[_Branch] = []
        self._queue: list[_Branch] = []
        self._recovered = 0
        self.offer(*seeds)

    @property
    def bound_s(self) -> float:
        return min((branch.bound_s for branch in self._branches), default=math.inf)

    @property
    def fits(self) -> bool:
        return bool(self.best and self.best.fits)

    def offer(self, *plans: CandidatePlan) -> None:
        for plan in plans:
            self.candidates.append(plan)
            if not self.best or plan.rank.beats(self.best.rank, NOTICEABLE):
                self.best = plan

    def explored(self) -> Explored:
        return Explored(self.best, tuple(self.candidates), self.bound_s)

    def open(self, meshes: Sequence[Mesh], only_count: int | None = None) -> list[_Branch]:
        """A branch for each mesh and schedule: at the lowest count, or for a pipeline at each."""
        found = []
        for mesh in meshes:
            counts, opens_next = [only_count or self._workload.base.count], not only_count
            if self._is_pipeline(mesh) and not only_count:
                counts, opens_next = self._space.counts(mesh)[::-1], False
            for count, pipeline in itertools.product(counts, self._space.pipelines(mesh)):
                found += self._opened(_Branch(mesh, pipeline, count, count, 0.0, opens_next))
        return found

    def explore(self, branches: list[_Branch], least_gain: float = _WORTHWHILE) -> None:
        """Works on the most promising branch until none is worth it, and then on the bound."""
        self._queue, self._recovered = branches, 0
        while self._queue:
            branch = min(self._queue, key=self._expected_s)
            if not self._is_worth(branch, least_gain):
                branch = min(self._branches, key=lambda each: each.bound_s)
                if not self._widens_gap(branch):
                    break
            branch.hope_s = next(branch.work, math.inf)
            if branch.hope_s == math.inf:
                self._queue.remove(branch)
            self._report(self.best, self.bound_s)

    def start_from_smallest(self) -> None:
        """If a leanest plan fits, tries its mesh at the counts that the search didn't get to."""
        space, limit_bytes, deadline = self._space, self._limit_bytes, self._deadline
        tried = [each.problem for each in self.candidates]
        for plan in smallest(space, self.feasible, limit_bytes, deadline):
            self.offer(plan)
            if plan.fits:
                self.offer(*recover(plan.problem, None, self.bound_s, limit_bytes, deadline))
                mesh = plan.problem.mesh
                reached = max((each.count for each in tried if each.mesh == mesh), default=0)
                for count in space.counts(mesh):
                    if reached < count < plan.problem.count:
                        self.explore(self.open([mesh], count))
                return

    def _expected_s(self, branch: _Branch) -> float:
        """Of meshes that tie, the simplest goes first."""
        handicap = 1 + NOTICEABLE * len(branch.mesh.shape)
        return branch.hope_s * self._unevenness_of(branch) * handicap

    def _unevenness_of(self, branch: _Branch) -> float:
        """Under one schedule, more stages are cut no more evenly than fewer were."""
        own = branch.pipeline
        known = (
            ratio
            for other, ratio in self._unevenness.items()
            if other.stages <= own.stages and (other.virtual_stages > 1) == (own.virtual_stages > 1)
        )
        return max(known, default=1.0)

    def _is_worth(self, branch: _Branch, least_gain: float) -> bool:
        if not self.best or not self.best.fits:
            return self._recovered < _MOST_FRUITLESS
        # Plans fall a little short of their branches' estimates, so compare estimate with estimate.
        time_s = self.best.time_s
        to_beat_s = min(max(self._hopes.get(self.best, time_s), time_s / _MOST_SHORTFALL), time_s)
        best, cuts = self.best.problem, self.best.balance
        is_alike = (branch.pipeline, branch.count) == (best.pipeline, best.count)
        if branch.pipeline.stages > 1 and not cuts:
            least_gain = _WORTH_A_PIPELINE
        elif cuts and is_alike and self.best in self._hopes:
            like_s = self._hopes[self.best] * self._unevenness_of(branch)  # as loose a bound
            to_beat_s = min(to_beat_s, like_s * _MOST_SHORTFALL)
        is_promising = self._expected_s(branch) < (1 - least_gain) * to_beat_s
        return is_promising and self._recovered < _MOST_RECOVERED and not self._deadline.expired()

    def _widens_gap(self, branch: _Branch) -> bool:
        """Whether more rounds could raise its bound, which is far below the best plan."""
        is_far = self.best is not None and self.best.time_s > (1 + _WIDE_GAP) * branch.bound_s
        is_open = branch in self._queue and not branch.is_bounded
        return is_open and is_far and self.fits and not self._deadline.expired()

    def _opened(self, branch: _Branch) -> list[_Branch]:
        pipeline = branch.pipeline
        if branch.count < pipeline.stages and pipeline != self._space.pipeline(branch.mesh):
            return []  # with so few micro-batches, interleaving only adds sends
        self._raise_to_floor(branch)
        branch.hope_s, branch.work = branch.bound_s, self._work(branch)
        self._branches.append(branch)
        return [branch]

    def _raise_to_floor(self, branch: _Branch) -> None:
        """Until it opens the next count it stands for all higher ones, which may not recompute."""
        limit_bytes = math.inf if branch.opens_next else self._limit_bytes
        floor_s = self._workload.floors.step_s(branch.pipeline, branch.count, limit_bytes)
        branch.bound_s = max(branch.bound_s, floor_s)

    def _work(self, branch: _Branch) -> Iterator[float]:
        """A coroutine: does one piece of work, and yields the best time that may still come."""
        mesh, count, is_pipeline = branch.mesh, branch.count, self._is_pipeline(branch.mesh)
        limit_bytes, deadline = self._limit_bytes, self._deadline
        bounding = self._warm_starts.get(mesh.shape[-1]) if is_pipeline else None
        for priced in dict.fromkeys([branch.priced_count, count]):
            problem = self._workload.can_split(count) and self._space.problem(mesh, priced)
            if not problem:
                branch.bound_s = math.inf
                if priced > branch.priced_count or not self._workload.can_split(count):
                    self._open_next(branch)
                return
            problem = problem.under(branch.pipeline)
            bounding = Lagrangian(problem, count, limit_bytes, bounding)
            yield from self._bounds(branch, bounding)
        assert problem and bounding

        if is_pipeline and branch.pipeline.virtual_stages == 1 and bounding.lacks_memory:
            branch.bound_s = max(branch.bound_s, pipeline_bound_s(bounding, limit_bytes, deadline))
            yield branch.bound_s

        # The bound leaves out transient tensors. Queue again by an estimate that counts them.
        start, totals, hope_s = bounding, bounding.mixed[0].totals, branch.bound_s
        if bounding.lacks_memory or estimated_bytes(totals).max() > bounding.limit_bytes:
            self._open_next(branch)
            start = Lagrangian(problem, count, limit_bytes, bounding, estimates=True)
            hope_s = max(self._uneven_s(branch, start.converge(deadline).bound_s), branch.bound_s)
            yield (hope_s := min(hope_s, _MOST_DOUBT * branch.bound_s))

        plans = recover(problem, start, branch.bound_s, limit_bytes, deadline)
        self._hopes |= dict.fromkeys(plans, hope_s)
        self._recovered += 1
        self.offer(*plans)
        if plans and plans[0].fits and (cuts := plans[0].balance):
            known = self._unevenness.get(branch.pipeline, _MOST_UNEVENNESS)
            even_s = self._workload.floors.uneven_s(cuts.pipeline, count, cuts.even_s)
            self._unevenness[branch.pipeline] = min(known, max(cuts.time_s / even_s, 1))
        if plans and plans[0].lacks_memory:
            self._open_next(branch)

    def _bounds(self, branch: _Branch, bounding: Lagrangian) -> Iterator[float]:
        """Yields the branch's bound after each round, which is inf if nothing fits."""
        mesh, is_pipeline = branch.mesh, self._is_pipeline(branch.mesh)
        if bounding.problem.least_state_bytes() > bounding.limit_bytes:
            self.feasible.append(mesh)
            branch.bound_s = math.inf
            yield math.inf
        while not bounding.has_converged:
            bounding.improve(self._deadline)
            branch.bound_s = max(branch.bound_s, self._uneven_s(branch, bounding.bound_s))
            branch.is_bounded = bounding.has_converged and bounding.problem.count == branch.count
            if bounding.problem.count == branch.priced_count:
                branch.free_bound_s = bounding.free_bound_s
            if bounding.free_bound_s < math.inf and mesh not in self.feasible:
                self.feasible.append(mesh)
            if bounding.lacks_memory:
                self._open_next(branch)
            if is_pipeline and branch.bound_s < math.inf:
                self._warm_starts[mesh.shape[-1]] = bounding
            yield branch.bound_s

    def _open_next(self, branch: _Branch) -> None:
        """Opens the mesh's next count of micro-batches."""
        if not branch.opens_next:
            return
        branch.opens_next, mesh, bound_s = False, branch.mesh, branch.free_bound_s
        self._raise_to_floor(branch)
        for count in [count for count in self._space.counts(mesh) if count > branch.count][:1]:
            following = _Branch(mesh, branch.pipeline, count, branch.priced_count, bound_s, True)
            self._queue += self._opened(following)

    def _uneven_s(self, branch: _Branch, even_s: float) -> float:
        return self._workload.floors.uneven_s(branch.pipeline, branch.count, even_s)

    def _is_pipeline(self, mesh: Mesh) -> bool:
        return self._space.pipeline(mesh).stages > 1
