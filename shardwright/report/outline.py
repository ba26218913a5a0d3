"""Arranges a plan's ops as a tree of modules, and folds repeated blocks that are sharded alike."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.graph.kinds import SOURCES
from planner.plan.program import RESHARD_AFTER_FORWARD, Program
from planner.plan.words import printable

_MOST_PARTS = 36  # modules in one picture, unless the scope has more children than that
_FEWEST_SMALL_REPEATS = 4  # three identical matmuls are Q, K and V; more are a stack


class OpTime(NamedTuple):
    compute_s: float  # with its copies and its optimizer step
    exposed_s: float  # of its collectives
    overlapped_s: float

    @property
    def step_s(self) -> float:
        """What it adds to the step."""
        return self.compute_s + self.exposed_s


@dataclass(eq=False)
class Module:
    """A node of the module tree. `own` are its ops' indices, and `ops` adds its descendants'."""

    path: str
    ops: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)
    children: dict[str, "Module"] = field(default_factory=dict)


@dataclass(eq=False)
class Scope:
    """What one picture of the graph shows: the `loose` ops, and folded modules.

    Each of `folders` is one folded module, or a run of identical blocks that are drawn as one.
    """

    module: Module
    loose: list[int]
    folders: list[list["Scope"]]

    def walk(self) -> Iterator["Scope"]:
        yield self
        for copy in itertools.chain.from_iterable(self.folders):
            yield from copy.walk()


class Outline:
    """Indexes a program for its views: ops by name, their users, the modules and the scopes."""

    def __init__(self, program: Program) -> None:
        self.program, self.ops = program, program.ops
        self.index = {op.name: index for index, op in enumerate(self.ops)}
        self.users: list[list[int]] = [[] for _ in self.ops]
        self.modules = {"": Module("")}
        for index, op in enumerate(self.ops):
            for edge in op.inputs:
                self.users[self.index[edge.op]].append(index)
            module = self.modules[""]
            module.ops.append(index)
            for name in op.module.split(".") if op.module else ():
                if name not in module.children:
                    path = f"{module.path}.{name}" if module.path else name
                    module.children[name] = self.modules[path] = Module(path)
                module = module.children[name]
                module.ops.append(index)
            module.own.append(index)
        self._runs = functools.cache(self._find_runs)
        self.root = self._scope(self.modules[""])

    @functools.cached_property
    def leader(self) -> list[int]:
        """For each op, its counterpart in the first of a run of identical blocks, or itself."""
        leader = list(range(len(self.ops)))
        for scope in reversed(list(self.root.walk())):  # inner runs first
            for first, *others in scope.folders:
                for other in others:
                    for model, op in zip(first.module.ops, other.module.ops, strict=True):
                        leader[op] = leader[model]
        return leader

    @functools.cached_property
    def twins(self) -> dict[int, list[int]]:
        """For each leader, its counterparts in all those blocks, itself first."""
        return {self.leader[ops[0]]: ops for ops in self.grouped(range(len(self.ops)))}

    @functools.cached_property
    def times(self) -> list[OpTime]:
        """Each op's part of the step. One that several stages run counts as in the first."""
        found = [[0.0, 0.0, 0.0] for _ in self.ops]
        for number, stage in enumerate(self.program.stages):
            for event in stage.events:
                op = self.index.get(event.op)
                if op is not None and self.ops[op].stages[:1] in ((), (number,)):
                    found[op][event.collective is not None] += event.time_s
                    found[op][2] += event.overlapped_s
        return [OpTime(*times_s) for times_s in found]

    def time_of(self, ops: Iterable[int]) -> OpTime:
        return OpTime(*map(sum, zip(*(self.times[op] for op in ops), strict=True)))

    def name(self, ops: Iterable[int]) -> str:
        """One printable name for the same op in several blocks."""
        return printable(span_name([self.ops[op].name for op in ops]))

    def grouped(self, ops: Iterable[int]) -> list[list[int]]:
        """These ops, with those that have one leader together."""
        groups = defaultdict(list)
        for op in ops:
            groups[self.leader[op]].append(op)
        return list(groups.values())

    def _scope(self, module: Module) -> Scope:
        """Unfolds the submodules as deeply as one picture allows."""
        loose, folders, _ = self._cut(module, 1)
        for depth in itertools.count(2):
            deeper, deeper_folders, parts = self._cut(module, depth)
            if parts > _MOST_PARTS or deeper_folders == folders:
                break
            loose, folders = deeper, deeper_folders
        return Scope(module, sorted(loose), [[self._scope(m) for m in run] for run in folders])

    def _cut(self, module: Module, depth: int) -> tuple[list[int], list[list[Module]], int]:
        """Unfolds to `depth`. Returns the loose ops, the folded modules and how many parts show."""
        loose, folders = list(module.own), []
        parts = int(any(self.ops[op].inputs for op in loose))
        runs = self._runs(module)
        has_repeats = any(len(run) > 1 for run in runs)
        for run in runs:
            # The odd one out among repeated blocks reads best folded like the others.
            is_block = has_repeats and _is_numbered(run[0])
            if len(run) > 1 or ((depth <= 1 or is_block) and self._majors(run[0]) > 1):
                folders.append(run)
                parts += 1
            else:
                inner_loose, inner_folders, inner_parts = self._cut(run[0], depth - 1)
                loose += inner_loose
                folders += inner_folders
                parts += inner_parts
        return loose, folders, parts

    def _find_runs(self, module: Module) -> list[list[Module]]:
        """The children in execution order, with neighbours that are sharded alike grouped."""
        children = sorted(module.children.values(), key=self._start)
        if len({len(child.ops) for child in children}) == len(children):
            return [[child] for child in children]
        runs = []
        for _, group in itertools.groupby(children, self._signature):
            run = list(group)
            is_stack = len(run) >= _FEWEST_SMALL_REPEATS and _is_numbered(run[0])
            runs += [run] if is_stack or self._majors(run[0]) > 1 else [[one] for one in run]
        return runs

    def _start(self, module: Module) -> int:
        return next((op for op in module.ops if self.ops[op].kind not in SOURCES), module.ops[0])

    def _majors(self, module: Module) -> int:
        return sum(self.ops[op].is_major for op in module.ops)

    def _signature(self, module: Module) -> list[object]:
        """Equal for modules with the same ops, shapes, layouts, stage and memory options."""
        ops = [self.ops[op] for op in module.ops]
        position = {op.name: at for at, op in enumerate(ops)}
        return [
            (
                op.name[len(module.path) :],
                [(position.get(edge.op), edge.output, edge.layout) for edge in op.inputs],
                [(made.shape, made.layout) for made in op.outputs],
                op.recomputed,
                op.stages,
                [
                    edge.policy == RESHARD_AFTER_FORWARD and edge.op in position
                    for edge in op.inputs
                ],
                [made.policy == RESHARD_AFTER_FORWARD for made in op.outputs],
            )
            for op in ops
        ]


def _is_numbered(module: Module) -> bool:
    return module.path[-1:].isdigit()


def span_name(names: list[str]) -> str:
    """One name for the same part of several blocks, as in `layers.0–31.mlp`."""
    first, last = (name.rpartition(":") for name in (names[0], names[-1]))
    paths = [parts[0] if parts[1] else parts[2] for parts in (first, last)]
    pairs = zip(*(path.split(".") for path in paths), strict=False)
    path = ".".join(a if a == b else f"{a}–{b}" for a, b in pairs)
    return f"{path}:{first[2]}" if first[1] else path
