"""The plan, adapted and lowered for each graph that a run meets."""

import dataclasses
from collections.abc import Callable, Mapping

from costmodel.layout import Axes
from executor.grid import Grid, Stages
from executor.lowering import Fetch, Lowered
from executor.passes import Results, run_passes
from planner.adapt import adapt, as_planned
from planner.graph import Graph
from planner.plan import Plan, Program

Work = Callable[[Fetch, int, int], Results]  # it takes the seed and the step's number too

_MOST_PROGRAMS = 64  # for batches of different shapes


@dataclasses.dataclass
class Programs:
    plan: Plan
    grid: Grid
    homes: Mapping[str, Stages]
    batch_axes: Axes
    compiles: bool
    _works: dict[Graph, Work] = dataclasses.field(default_factory=dict)

    def work_for(self, whole: Graph, split: frozenset[int]) -> Work:
        """`split` has the inputs of which each rank passes only its own rows."""
        work = self._works.pop(whole, None)
        if work is None:
            graph = as_planned(self.plan, whole)
            program = adapt(self.plan, graph, self.batch_axes, split)
            work = work_of(self.plan, graph, program, self.grid, self.homes, self.compiles)
        if len(self._works) == _MOST_PROGRAMS:
            del self._works[next(iter(self._works))]  # the least recently used
        self._works[whole] = work
        return work


def work_of(
    plan: Plan,
    graph: Graph,
    program: Program,
    grid: Grid,
    homes: Mapping[str, Stages],
    compiles: bool = False,
) -> Work:
    """This rank's device work. `homes` has the stages that hold each parameter."""
    if grid.stages > 1:
        from executor.pipeline import Pipeline  # its imports are slow

        return Pipeline(plan, graph, program, grid, homes, compiles).run
    lowered = Lowered(graph, program, grid, compiles)
    return lambda source, seed, step: run_passes(lowered, source, grid, seed, step)
