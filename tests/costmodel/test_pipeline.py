import itertools
import random

import pytest
from harness.round_cluster import round_cluster

from costmodel.pipeline import Pipeline, play, step_time_s


@pytest.mark.parametrize(("stages", "count"), [(2, 1), (4, 3), (4, 4), (3, 8)])
def test_even_stages_take_what_their_schedule_does(stages, count):
    passes = play([1.0] * stages, [2.0] * stages, count)
    assert passes[0][-1].end_s == 3 * (count + stages - 1)
    assert step_time_s([3.0] * stages, [0.5] * stages, count) == passes[0][-1].end_s + 0.5
    pipeline = Pipeline(round_cluster(1, stages), stages)
    for stage, own in enumerate(passes):
        begun = itertools.accumulate(-1 if each.is_backward else 1 for each in own)
        assert max(begun) == pipeline.backlog(stage, count).micro_batches


def test_uneven_stages_are_priced_at_or_a_little_above_their_schedule():
    generator = random.Random(0)
    for _ in range(50):
        stages = generator.randint(2, 6)
        count = generator.randint(stages, 4 * stages)
        turns_s = [generator.uniform(0.9, 1.1) for _ in range(stages)]
        passes = play([x / 3 for x in turns_s], [2 * x / 3 for x in turns_s], count)
        assert 1 - 1e-9 <= step_time_s(turns_s, [0] * stages, count) / passes[0][-1].end_s < 1.06


def test_only_a_send_between_nodes_takes_the_network():
    pipeline = Pipeline(round_cluster(2, 4), 4)
    inside, between, after = (pipeline.send_rate(stage).time_s(10**9) for stage in range(3))
    assert inside == after < between / 5
    assert (pipeline.stage_cluster.nodes, pipeline.stage_cluster.devices) == (1, 2)


def test_stages_that_straddle_nodes_are_priced_with_the_network():
    stage = Pipeline(round_cluster(2, 6), 3).stage_cluster
    assert (stage.nodes, stage.devices_per_node) == (2, 2)
