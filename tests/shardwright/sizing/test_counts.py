"""The order of tries, against trying every count, on made-up curves of speed."""

import random

import pytest

from shardwright.sizing.counts import MOST_GPUS, gpu_counts, next_count

SAMPLES = 512
COUNTS = gpu_counts(8, SAMPLES)


def tried(speed, needed):
    """One GPU reaches 1 at best."""
    speeds = {}
    while count := next_count(COUNTS, SAMPLES, speeds, needed, 1.0):
        assert count not in speeds
        speeds[count] = speed(count)
    return speeds


def smallest(speeds, needed):
    return min((n for n, speed in speeds.items() if speed and speed >= needed), default=None)


def test_counts_are_whole_nodes_and_include_those_that_divide_the_batch():
    assert COUNTS[:14] == [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112]
    assert COUNTS[-1] == MOST_GPUS
    assert set(gpu_counts(8, 1152)) - set(COUNTS) == {72, 144, 288, 576, 1152}


@pytest.mark.parametrize(("efficiency", "most_tries"), [(0.95, 3), (0.8, 3), (0.5, 3), (0.1, 5)])
def test_steady_scaling_takes_few_searches(efficiency, most_tries):
    for needed in range(20, 2000, 7):
        speeds = tried(lambda n: efficiency * n, needed)
        assert smallest(speeds, needed) == min(n for n in COUNTS if efficiency * n >= needed)
        assert len(speeds) <= most_tries


def test_a_smaller_count_that_suits_the_batch_is_found_behind_larger_ones_that_miss():
    for needed in range(20, 2000, 7):
        every = {n: n * (0.9 if n.bit_count() == 1 else 0.3) for n in COUNTS}
        assert smallest(tried(every.get, needed), needed) == smallest(every, needed)


def test_the_next_smaller_count_misses_however_speed_jumps():
    draws = random.Random(0)
    for _ in range(200):
        every = {n: n * draws.uniform(0.6 if n.bit_count() == 1 else 0.1, 1) for n in COUNTS}
        needed = draws.uniform(2, 5000)
        found = smallest(tried(every.get, needed), needed)
        assert every[found] >= needed > every[COUNTS[COUNTS.index(found) - 1]]


@pytest.mark.parametrize("least", [1, 3, 20, 56, 64, 700])
def test_without_a_deadline_it_is_the_smallest_that_fits(least):
    speeds = tried(lambda n: 0.5 * n * (n >= least), 0.0)
    assert smallest(speeds, 0.0) == min(n for n in COUNTS if n >= least)


def test_it_gives_up_soon_once_more_gpus_stop_helping():
    speeds = tried(lambda n: min(0.8 * n, 100), 300)
    assert smallest(speeds, 300) is None and len(speeds) <= 3
    assert tried(lambda n: n, 2 * MOST_GPUS) == {}
