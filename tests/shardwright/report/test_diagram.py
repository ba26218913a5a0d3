"""What a picture must keep of the graph, however ops are folded, boxed and untangled."""

import itertools
from dataclasses import replace

import networkx as nx
import pytest

from shardwright.plans import Plan
from shardwright.report.graph.diagram import BOX, FOLDER, PORT, diagram
from shardwright.report.graph.tangles import layers_crossed, tangled
from shardwright.report.outline import Outline


@pytest.mark.parametrize("every_op", [False, True])
def test_every_op_is_in_one_box_and_every_use_has_a_path(plan, every_op):
    outline, boxed = Outline(plan.program), []
    for scope in outline.root.walk():
        picture, _ = diagram(outline, scope, (), every_op)
        node_of = {
            outline.ops[scope.module.ops[place]].name: number
            for number, node in enumerate(picture.nodes)
            for place in node.ops
        }
        boxed += [scope.module.ops[place] for node in picture.nodes for place in node.ops]
        arrows = nx.DiGraph([arrow[:2] for arrow in picture.arrows])
        assert nx.is_directed_acyclic_graph(arrows)
        for name, number in node_of.items():
            for end in plan.program.by_name[name].inputs:
                assert nx.has_path(arrows, node_of.get(end.op, number), number)
    assert sorted(boxed) == list(range(len(plan.program.ops)))


def test_an_unrolled_loop_keeps_its_chain_and_gets_ports_for_its_fans(unrolled_plan):
    outline = Outline(unrolled_plan.program)
    picture, _ = diagram(outline, outline.root, (), every_op=False)
    arrows = nx.DiGraph([arrow[:2] for arrow in picture.arrows])
    steps = [
        n for n, node in enumerate(picture.nodes) if node.type == BOX and "matmul" in node.title
    ]
    assert len(steps) == 70 and nx.is_path(arrows, steps)
    assert max(degree for _, degree in arrows.degree) <= 5
    fans = {(n.note, n.title, n.copies) for n in picture.nodes if n.type == PORT and n.copies > 1}
    assert fans == {("to", "matmul#2", 69), ("from", "input 0", 70)}


def test_recomputed_blocks_are_folded_apart_from_the_others(lean_plan):
    ops = [
        replace(op, recomputed=False, recompute_s=0.0) if op.module.startswith("blocks.2") else op
        for op in lean_plan.program.ops
    ]
    outline = Outline(replace(lean_plan.program, ops=tuple(ops)))
    picture, _ = diagram(outline, outline.root, (), every_op=False)
    folders = {node.title: node.marks for node in picture.nodes if node.type == FOLDER}
    assert folders == {"blocks.0–1": ("checkpointed",), "blocks.2": ()}


def test_just_the_edges_that_run_twice_a_micro_batch_are_marked(folder):
    program = Plan.load(folder / "regather.json").program
    outline = Outline(program)
    marked = {
        outline.ops[scope.module.ops[node.target]].name
        for scope in outline.root.walk()
        for node in diagram(outline, scope, (), every_op=True)[0].nodes
        if any(call.again for call in node.calls)
    }
    twice = 2 * program.micro_batches
    assert marked == {
        op.name
        for op in program.ops
        if any(step.collectives() and step.forward_runs == twice for step in op.reshards)
    }
    assert marked


def test_only_the_longest_arrows_of_a_dense_stack_are_cut():
    arrows = set(itertools.combinations(range(40), 2))
    cut = tangled(sorted(arrows))
    assert min(b - a for a, b in cut) > max(b - a for a, b in arrows - cut) > 2
    assert sum(b - a - 1 for a, b in arrows - cut) <= 600


def test_weights_down_a_long_chain_cross_nothing_and_a_cycle_does_no_harm():
    chain = [(step, step + 1) for step in range(200)]
    weights = [(1000 + step, step) for step in range(200)]
    assert not any(layers_crossed(chain + weights).values())
    assert tangled([*chain, (200, 0)]) == set()
