"""A cluster that is corrected by a run's times predicts the hardware that gave them."""

import dataclasses

import pytest
import torch
from one_process import Net
from torch import nn

import shardwright
from costmodel.cluster_file import load_cluster
from costmodel.collectives import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, wire_rate
from executor.calibration.links import Group, Timing, predicted_s
from planner.capture.example import capture
from planner.options import Options
from planner.step.adapt import as_planned, repriced_s
from shardwright.train import correction

PRESET = load_cluster("4xH100")
OPTIONS = {"compile": False, "stages": 1, "micro_batches": 1}


@pytest.fixture(scope="module")
def planned():
    with torch.device("meta"):
        layers = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096))
        job = (
            Net(lambda net, x: net.layers(x).square().mean(), layers=layers),
            torch.empty(2048, 4096),
        )
    plan = shardwright.plan(*job, cluster=PRESET, **OPTIONS)
    return plan, capture(*job, None, Options(), None)


def measured_on(truth, plan, graph):
    kinds = ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER
    calls = [Timing(kind, Group(1, 4), size, 0) for kind in kinds for size in (2**14, 2**25)]
    timings = [call._replace(time_s=predicted_s(truth, call, wire_rate)) for call in calls]
    return correction.Measured(repriced_s(plan, graph, truth), timings)


def with_links(cluster, share):
    bandwidth = cluster.intra_node.bandwidth_bytes_per_s * share
    link = dataclasses.replace(cluster.intra_node, bandwidth_bytes_per_s=bandwidth)
    return dataclasses.replace(cluster, intra_node=link)


def test_a_plan_on_its_own_cluster_takes_its_predicted_time(planned):
    plan, captured = planned
    time_s = repriced_s(plan, as_planned(plan, captured.graph), PRESET)
    assert time_s == pytest.approx(plan.step_time_s)


@pytest.mark.parametrize(("slowdown", "links", "gains"), [(1.3, 1 / 1.3, False), (0.7, 1e-3, True)])
def test_the_file_has_the_true_speeds_and_a_gain_is_told(
    planned, tmp_path, capsys, slowdown, links, gains
):
    (plan, captured), path = planned, tmp_path / "cluster.toml"
    truth, graph = correction.slowed(with_links(PRESET, links), slowdown), captured.graph
    measured = measured_on(truth, plan, as_planned(plan, graph))
    correction.correct(plan, captured, measured, OPTIONS, path)

    found = load_cluster(path)
    assert repriced_s(plan, graph, found) == pytest.approx(measured.step_s, rel=0.02)
    for timing in measured.collectives:
        assert predicted_s(found, timing, wire_rate) == pytest.approx(timing.time_s, rel=0.1)
    if not gains:
        assert found.device.rate("float32") == pytest.approx(truth.device.rate("float32"), rel=0.03)
    assert (f"--cluster {path}" in capsys.readouterr().err) == gains


def test_the_file_keeps_the_overlap_that_a_plan_gave_up_and_replaces_no_other(planned, tmp_path):
    (plan, captured), path = planned, tmp_path / "cluster.toml"
    lean = dataclasses.replace(PRESET, device=dataclasses.replace(PRESET.device, overlap=0.0))
    given = dataclasses.replace(plan, cluster=lean), captured, correction.Measured(0.01, [])
    correction.correct(*given, {**OPTIONS, "cluster": "4xH100", "time_limit": 1e-9}, path)
    assert load_cluster(path).device.overlap == PRESET.device.overlap
    path.write_text("mine")
    correction.correct(*given, OPTIONS, path)
    assert path.read_text() == "mine"
