import itertools

import networkx as nx
import numpy as np
import pytest
from harness.pieces import block, every_layout
from harness.round_cluster import round_cluster

from costmodel.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER
from costmodel.layout import Placement, can_combine
from costmodel.mesh import Mesh
from costmodel.redistribution import KEEP, PAD, SLICE
from costmodel.routes import Payload, Routes, _rate

# By what an axis holds before and after: the step, and its transpose.
STEPS = {
    "SR": (ALL_GATHER, REDUCE_SCATTER),
    "PS": (REDUCE_SCATTER, ALL_GATHER),
    "PR": (ALL_REDUCE, ALL_REDUCE),
    "SS": (ALL_TO_ALL, ALL_TO_ALL),
    "RS": (SLICE, PAD),
    "RP": (KEEP, KEEP),
}


def layout(text):
    return tuple(map(Placement.parse, text.split()))


def mesh_of(*shape, nodes=1):
    return Mesh(round_cluster(nodes, int(np.prod(shape)) // nodes), shape)


def every_step(payload, mesh, alltoall):
    """All layouts of the tensor, joined by each single step that there is, with its time."""
    layouts, graph = every_layout(payload.shape, mesh.shape), nx.DiGraph()
    whole, first = np.empty(payload.shape), (0,) * len(mesh.shape)
    elements = {each: block(whole, each, mesh.shape, first).size for each in layouts}
    for a, b in itertools.permutations(layouts, 2):
        axes = tuple(axis for axis in mesh.axes if a[axis] != b[axis])
        change, *others = {str(a[axis])[0] + str(b[axis])[0] for axis in axes}
        blocks_exist = all(
            can_combine(payload.shape, a[old], mesh.shape[old], b[new], mesh.shape[new])
            for old, new in itertools.product(axes, repeat=2)
        )
        if change in STEPS and not others and (change != "SS" or (alltoall and blocks_exist)):
            size = payload.element_bytes * max(elements[a], elements[b])
            rates = (_rate(mesh, kind, axes) for kind in STEPS[change][: 1 + payload.backward])
            graph.add_edge(a, b, weight=sum(rate.time_s(size) for rate in rates))
    return graph


@pytest.mark.parametrize("alltoall", [True, False])
@pytest.mark.parametrize(("element_bytes", "backward"), [(4, True), (2**20, True), (2**20, False)])
@pytest.mark.parametrize(
    ("shape", "mesh"),
    [((24, 7), mesh_of(4)), ((12, 5), mesh_of(2, 3, nodes=2)), ((2, 3), mesh_of(2, 2, 2, nodes=2))],
    ids=["one axis", "two axes", "three axes"],
)
def test_paths_are_the_cheapest_that_brute_force_finds(
    shape, mesh, element_bytes, backward, alltoall
):
    payload = Payload(shape, element_bytes, backward)
    graph = every_step(payload, mesh, alltoall)
    routes = Routes(payload, mesh, frozenset(graph), alltoall)
    for source, cheapest in nx.all_pairs_dijkstra_path_length(graph):
        assert len(cheapest) == len(graph)
        priced = routes.times_s([source], list(cheapest))[0]
        assert priced == pytest.approx(list(cheapest.values()), rel=1e-9)
        forward_s = [sum(reshard.forward_s for reshard in routes.path(source, x)) for x in cheapest]
        assert routes.forward_s([source], list(cheapest))[0] == pytest.approx(forward_s, rel=1e-9)
        for target, time_s in cheapest.items():
            reshards = routes.path(source, target)
            visited = [source, *(reshard.layout for reshard in reshards)]
            assert visited[-1] == target and nx.is_path(graph, visited)
            assert abs(sum(reshard.time_s for reshard in reshards) - time_s) <= 1e-9 * time_s


def path(source, target, mesh, shape=(4096, 4096), backward=True, alltoall=True):
    ends = layout(source), layout(target)
    return Routes(Payload(shape, 4, backward), mesh, frozenset(ends), alltoall).path(*ends)


@pytest.mark.parametrize(
    ("source", "target", "mesh", "expected"),
    [
        ("S0", "S0", (4,), []),
        ("S0", "S1", (4,), [(ALL_TO_ALL, (0,))]),
        ("P", "S1", (4,), [(REDUCE_SCATTER, (0,))]),
        ("S0", "P", (4,), [(ALL_GATHER, (0,)), (KEEP, (0,))]),
        ("P P", "R R", (2, 2), [(ALL_REDUCE, (0, 1))]),
        ("S0 S1", "R R", (2, 2), [(ALL_GATHER, (0, 1))]),
        ("P R", "R S0", (2, 2), [(SLICE, (1,)), (ALL_REDUCE, (0,))]),  # so half as much is summed
    ],
)
def test_the_usual_changes_take_the_usual_steps(source, target, mesh, expected):
    assert [
        (reshard.kind, reshard.axes) for reshard in path(source, target, mesh_of(*mesh))
    ] == expected


@pytest.mark.parametrize("mesh", [(4,), (2, 2), (2, 2, 2)], ids=str)
def test_no_path_has_an_all_to_all_when_it_is_forbidden(mesh):
    layouts = every_layout((4, 7), mesh)

    def kinds(alltoall):
        routes = Routes(Payload((4, 7), 2**20, True), mesh_of(*mesh), frozenset(layouts), alltoall)
        paths = itertools.starmap(routes.path, itertools.permutations(layouts, 2))
        return {
            call.kind
            for reshards in paths
            for reshard in reshards
            for call in reshard.collectives()
        }

    assert kinds(alltoall=False) == {ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE}
    assert ALL_TO_ALL in kinds(alltoall=True)


def test_a_step_lists_its_transpose_only_where_a_gradient_comes_back():
    def calls(backward):
        (reshard,) = path("S0", "R", mesh_of(4), (10, 100), backward)
        return [(call.kind, call.bytes, call.backward) for call in reshard.collectives()]

    assert calls(backward=True) == [(ALL_GATHER, 4000, False), (REDUCE_SCATTER, 4000, True)]
    assert calls(backward=False) == [(ALL_GATHER, 4000, False)]


@pytest.mark.parametrize("backward", [False, True])
def test_a_small_gather_has_its_own_latency_and_that_of_its_transpose(backward):
    mesh, split, whole = mesh_of(4), layout("S0"), layout("R")
    routes = Routes(Payload((8, 8), 4, backward), mesh, frozenset([split, whole]), True)
    there_s, back_s = (_rate(mesh, kind, (0,)).latency_s for kind in STEPS["SR"])
    found = routes.gather_latencies_s([split], [whole], most_bytes=256).ravel().tolist()
    assert found == [there_s, back_s * backward] and back_s > 0
    assert not routes.gather_latencies_s([split], [whole], most_bytes=255).any()


def test_what_is_beside_a_paths_longest_reshard_is_the_sum_of_its_others():
    mesh, payload = mesh_of(2, 4, nodes=2), Payload((512, 1024), 2, True)
    layouts = tuple(map(layout, ("R R", "S0 S0", "S0 S1", "S1 R", "P S0", "R S1", "P P")))
    routes = Routes(payload, mesh, frozenset(layouts), True)
    found, lengths = routes.beside_longest_s(layouts, layouts), set()
    for (i, a), (j, b) in itertools.product(enumerate(layouts), repeat=2):
        if routes.times_s([a], [b]) < np.inf:
            *others, _ = sorted(routes.path(a, b), key=lambda x: x.time_s) or [None]
            assert found[:, i, j].sum() == pytest.approx(sum(x.time_s for x in others), abs=1e-12)
            lengths.add(len(others))
    assert lengths >= {0, 1, 2}
