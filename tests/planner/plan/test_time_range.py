import functools
from dataclasses import replace

import pytest
import torch
from one_process import Net
from torch import nn

import shardwright
from costmodel.cluster import CALIBRATED, LINKS_CALIBRATED
from costmodel.cluster_file import load_cluster
from costmodel.presets import EXPECTED_ERRORS
from costmodel.units import format_seconds
from planner.plan.time_range import NETWORK, Exposure, step_time_range_s
from shardwright.train.correction import slowed

FIGURES = {"error.network_factor": 2.0, "error.stall_s": 0.01}


@functools.cache
def planned(cluster, **options):
    with torch.device("meta"):
        layers = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4)))
    model = Net(lambda net, x: net.layers(x).sum(), layers=layers)
    options = {"mode": "data"} | options
    return shardwright.plan(model, torch.empty(1024, 4096), cluster=cluster, **options)


def width(plan, **changes):
    low_s, high_s = step_time_range_s(plan.program, replace(plan.cluster, **changes))
    assert 0 < low_s < plan.step_time_s < high_s
    return high_s / low_s


@pytest.mark.parametrize(
    ("exposure", "expected_s"),
    [
        (Exposure(10), (9, 11)),
        (Exposure(10, ((NETWORK, 2, 3),)), (8, 13)),  # twice what is hidden is still hidden
        (Exposure(10, ((NETWORK, 2, 5),)), (8, 15)),
        (Exposure(10, stalls=100), (9, 12)),
    ],
)
def test_the_range_grows_by_what_a_slow_link_or_host_would_cost(exposure, expected_s):
    assert exposure.range_s(0.1, FIGURES) == pytest.approx(expected_s)


def test_the_range_is_wider_where_less_is_known():
    node, network = planned("2xH100"), planned("2x1xH100")
    assert width(node) < width(network) and width(node) < width(planned("2xH200"))
    assert width(planned("2xH200")) < width(planned("2xH100-PCIe"))
    widths = [
        width(network, basis=basis, expected_error=EXPECTED_ERRORS[basis])
        for basis in (CALIBRATED, LINKS_CALIBRATED, network.cluster.basis)
    ]
    assert widths[0] <= widths[1] < widths[2]


def test_the_cpu_preset_allows_for_any_core_until_a_run_has_corrected_it():
    plan = planned("2xcpu")
    low_s, high_s = plan.summary()["step_time_range_s"]
    assert low_s < plan.step_time_s / 5 and high_s > 5 * plan.step_time_s
    assert width(plan, device=slowed(plan.cluster, 1.1).device) == pytest.approx(1.5 / 0.5)


def test_only_a_pipeline_across_nodes_may_stall():
    options = {"stages": 2, "micro_batches": 4, "schedule": "1f1b"}
    plans = planned("2xH100", **options), planned("2x1xH100", **options), planned("2x1xH100")
    inside, across, plain = (Exposure.of(x.program, x.cluster).stalls for x in plans)
    assert inside == plain == 0 and across >= 4 * 2 * 2


def test_a_calibrated_cluster_has_its_own_error_and_the_summary_shows_it():
    plan = planned(replace(load_cluster("2x1xH100"), basis=CALIBRATED, expected_error=0.25))
    low_s, high_s = plan.summary()["step_time_range_s"]
    assert (low_s, high_s) == pytest.approx((0.75 * plan.step_time_s, 1.25 * plan.step_time_s))
    assert f"{format_seconds(low_s)} to {format_seconds(high_s)}" in str(plan)
