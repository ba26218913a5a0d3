"""The search: the fastest plan that fits, beside each hand-written style at its best."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from costmodel.mesh import Mesh, mesh_shapes
from planner import advice
from planner.draw import draw
from planner.fitting import Fitted, Fitter, Savings
from planner.graph import Graph
from planner.options import AUTO, MOST_AXES, RANDOM, Options
from planner.pins import Demands, resolve_pins
from planner.plan import Program
from planner.savings import Saving
from planner.solver import Deadline
from planner.spaces import Automatic, Solving, Style
from planner.styles import BASELINES, divides_batch

_NOTICEABLE = 1e-6  # a more intricate plan must be faster than a hand-written one by this share
_NODE_DEVICES = 8
_MOST_DEVICES = 1024  # in a cluster that is suggested


@dataclass(frozen=True)
class Outcome:
    """The best program, and each hand-written style's best."""

    saving: Saving
    limit_bytes: int
    program: Program
    baselines: dict[str, Program]
    lower_bound_s: float


def search(graph: Graph, cluster: Cluster, options: Options, modules: Sequence[str]) -> Outcome:
    deadline = Deadline(options.time_limit or None)
    options.check_mesh(cluster)
    demands = resolve_pins(graph, options, cluster.devices, modules)
    limit_bytes = options.memory_bytes or cluster.device.usable_bytes
    savings = Savings(graph, options)
    fitter, unpinned = Fitter(savings, cluster, limit_bytes), Solving({}, deadline)
    baselines = {
        "+".join(words): fitted
        for words in BASELINES
        if (fitted := fitter.best(Style(unpinned, cluster, words), unpinned))
    }

    solving = Solving(demands, deadline)
    chosen: tuple[Saving, Program] | None
    if options.mode == RANDOM:
        chosen, solving.lower_bound_s = _at_random(fitter, cluster, options, demands), 0.0
    else:
        if options.mode == AUTO:
            best = _automatic(fitter, solving, cluster, options, baselines, bool(demands))
        else:
            best = _in_style(fitter, solving, cluster, options)
        chosen = (best.found.saving, best.program) if best else None
    if chosen is None:
        blocked = next(
            (op for op in demands if solving.blocked and op.name == solving.blocked.name), None
        )
        raise ShardwrightError(advice.pins_impossible(demands, blocked, options))
    saving, program = chosen
    if program.memory.total_bytes > limit_bytes:
        larger = _smallest_cluster(savings, cluster, limit_bytes) if options.mode == AUTO else None
        raise ShardwrightError(advice.nothing_fits(program, cluster, options, limit_bytes, larger))
    programs = {style: fitted.program for style, fitted in baselines.items()}
    bound_s = min(solving.lower_bound_s, program.time_s)
    return Outcome(saving, limit_bytes, program, programs, bound_s)


def _automatic(
    fitter: Fitter,
    solving: Solving,
    cluster: Cluster,
    options: Options,
    baselines: dict[str, Fitted],
    is_pinned: bool,
) -> Fitted | None:
    shape = options.mesh_shape
    space = Automatic(solving, cluster, shape)
    space.guides += (fitted.found for fitted in baselines.values())
    best = fitter.best(space, solving)
    if best and best.fits:
        # Where the fastest plan of all fitted, no limit binds, and the bound covers these too.
        room = fitter.limit_bytes - best.least_bytes
        limit = math.inf if best.found.is_unlimited else best.found.memory_bytes + room
        if finer := space.finer(best.found, limit):
            fitted = fitter.finish(finer)
            best = min(best, fitted if fitted.fits else fitter.settle(finer), key=lambda x: x.rank)
    for seed in () if is_pinned else baselines.values():
        misfit, size = best.rank if best else (True, math.inf)
        if shape in (None, seed.program.mesh) and seed.rank < (misfit, size * (1 + _NOTICEABLE)):
            best = seed
    return best


def _in_style(
    fitter: Fitter, solving: Solving, cluster: Cluster, options: Options
) -> Fitted | None:
    space = Style(solving, cluster, options.style, options.mesh_shape)
    setting = fitter.savings.plain.setting
    if not any(divides_batch(setting.parts, options.style, mesh.shape) for mesh in space.meshes):
        raise ShardwrightError(
            advice.style_impossible(setting.graph, cluster, options, space.meshes)
        )
    return fitter.best(space, solving)


def _at_random(
    fitter: Fitter, cluster: Cluster, options: Options, demands: Demands
) -> tuple[Saving, Program] | None:
    every = (s for axes in range(MOST_AXES) for s in mesh_shapes(cluster.devices, axes + 1))
    shapes = [options.mesh_shape] if options.mesh_shape else every
    meshes, drawn = [Mesh(cluster, shape) for shape in shapes], []
    for saving, program in draw(fitter.savings, meshes, demands, options.seed or 0):
        if program.memory.total_bytes <= fitter.limit_bytes:
            return saving, program
        drawn.append((saving, program))
    return min(drawn, key=lambda pair: pair[1].memory.total_bytes, default=None)


def _smallest_cluster(savings: Savings, cluster: Cluster, limit_bytes: int) -> Cluster | None:
    """Of the same devices and nodes, with nothing pinned."""
    floor = Fitter(savings, cluster, limit_bytes).floor(savings.levels[-1])
    least = floor.stored_bytes * cluster.devices / limit_bytes
    clusters = [larger for larger in _larger(cluster) if larger.devices >= least]

    def works(index: int) -> bool:
        fitter = Fitter(savings, clusters[index], limit_bytes)
        space = Automatic(Solving({}, Deadline()), clusters[index], None)
        return fitter.finish(fitter.smallest(space)).fits

    # Sizes that nothing divides by can fail above one that works, so the first few go one by one.
    low, high = -1, 0
    while high < len(clusters) and not works(high):
        low, high = high, high + 1 if high < 3 else 4 * high
    if high >= len(clusters):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle) else (middle, high)
    return clusters[high]


def _larger(cluster: Cluster) -> Iterator[Cluster]:
    per_node, kind = cluster.devices_per_node, cluster.device.name
    while cluster.nodes == 1 and per_node < _NODE_DEVICES:
        per_node += 1
        yield dataclasses.replace(cluster, name=f"{per_node}x{kind}", devices_per_node=per_node)
    for nodes in range(cluster.nodes + 1, _MOST_DEVICES // per_node + 1):
        name = f"{nodes}x{per_node}x{kind}"
        yield dataclasses.replace(cluster, name=name, nodes=nodes, devices_per_node=per_node)
