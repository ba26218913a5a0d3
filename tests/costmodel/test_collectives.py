import pytest
from harness.round_cluster import round_cluster

from costmodel.collectives import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, collective
from costmodel.mesh import Mesh

LAUNCH_US, PACK_US = 5, 250  # 100 MB are read and written at 80% of 1 TB/s


@pytest.mark.parametrize(
    ("kind", "axes", "latency_us", "transfer_us"),
    [
        # Four devices in a node: two hops of 1 us, and 75 MB at 100 GB/s.
        (ALL_GATHER, (1,), 2, 750),
        (REDUCE_SCATTER, (1,), 2, 750),
        (ALL_TO_ALL, (1,), 2, 750),
        (ALL_REDUCE, (1,), 4, 1500),
        # One device in each of two nodes: a hop of 10 us, and 50 MB at 10 GB/s.
        (ALL_GATHER, (0,), 10, 5000),
        (ALL_REDUCE, (0,), 20, 10000),
        # All eight: a node's four links share a ring's 87.5 MB, and an all-reduce's 50 MB each way.
        # Each sends its own all-to-all.
        (ALL_GATHER, (0, 1), 12, 2187.5),
        (ALL_REDUCE, (0, 1), 24, 2500),
        (ALL_TO_ALL, (0, 1), 12, 5000),
    ],
)
def test_the_time_of_100_megabytes_on_two_nodes_of_four(kind, axes, latency_us, transfer_us):
    time_s = collective(Mesh(round_cluster(2, 4), (2, 4)), kind, axes, 10**8).time_s
    assert time_s * 1e6 == pytest.approx(LAUNCH_US + PACK_US + latency_us + transfer_us)


def test_all_of_a_ring_on_cpus_crosses_between_the_nodes():
    time_s = collective(Mesh(round_cluster(2, 4, "cpu"), (8,)), ALL_GATHER, (0,), 10**8).time_s
    assert time_s * 1e6 == pytest.approx(LAUNCH_US + PACK_US + 12 + 8750)


def test_a_reduce_scatter_on_cpus_costs_an_all_reduce():
    time_s = collective(Mesh(round_cluster(1, 4, "cpu"), (4,)), REDUCE_SCATTER, (0,), 10**8).time_s
    assert time_s * 1e6 == pytest.approx(LAUNCH_US + PACK_US + 4 + 1500)
