"""Every rank reads the same batches, epoch after epoch."""

import itertools
import random

import pytest
import torch

from costmodel.errors import ShardwrightError
from shardwright.batches import Batches


def test_shuffled_data_agrees_whatever_else_a_rank_draws():
    def data():
        loader = torch.utils.data.DataLoader(range(8), batch_size=4, shuffle=True)
        return ((rows.tolist(), random.random()) for rows in loader)

    def read(other_draws):
        seen = []
        for batch in itertools.islice(Batches(data, seed=0), 4):
            seen.append(batch)
            torch.rand(other_draws), random.choices("ab", k=other_draws)
        return seen

    seen = read(other_draws=0)
    assert seen == read(other_draws=3)
    first, second = seen[0][0] + seen[1][0], seen[2][0] + seen[3][0]
    assert first != second and sorted(first) == sorted(second) == list(range(8))


def test_data_that_cannot_start_again_is_refused():
    used_once = iter([1, 2])
    with pytest.raises(ShardwrightError, match="fresh iterable"):
        list(Batches(lambda: used_once, seed=0))


def test_data_with_a_generator_of_its_own_resumes_and_other_data_is_noticed():
    def loader(seed):
        generator = torch.Generator().manual_seed(seed)
        rows = torch.utils.data.DataLoader(range(9), 3, shuffle=True, generator=generator)
        return Batches(lambda: rows, seed=0)

    straight = loader(1)
    list(itertools.islice(straight, 7))
    position = straight.position()
    (resumed := loader(1)).go_to(position)
    assert all(torch.equal(next(straight), next(resumed)) for _ in range(5))
    with pytest.warns(UserWarning, match="batch 7 isn't what it was"):
        loader(2).go_to(position)
