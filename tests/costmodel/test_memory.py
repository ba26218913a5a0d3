import functools

import pytest
import torch

from costmodel.memory import OPTIMIZERS, Memory

IN_TORCH = {
    "adamw": torch.optim.AdamW,
    "fused_adamw": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_is_charged_the_states_that_torch_keeps(name):
    weight = torch.nn.Parameter(torch.ones(3, 5))
    optimizer = IN_TORCH[name]([weight])
    weight.grad = torch.ones(3, 5)
    optimizer.step()
    kept = [state for state in optimizer.state[weight].values() if state.shape == weight.shape]
    assert OPTIMIZERS[name].states == len(kept)


def test_memory_adds_up_by_kind():
    total = Memory(1, 20, 300, 4000) + Memory(4, 30, 200, 1000)
    assert total == Memory(5, 50, 500, 5000)
    assert total.total_bytes == 5555
