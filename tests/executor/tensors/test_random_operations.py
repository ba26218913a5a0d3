"""Random sequences of tensor operations on parameters and gradients, against one device."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from one_process import Net, cluster
from torch import nn

import shardwright


def build():
    def forward(net, ids, y):
        hidden = net.b(net.a(net.table(ids)).tanh() * net.gain + net.shift.sum((0, 1)))
        return F.cross_entropy(net.c(hidden.tanh()).mean(1), y)

    torch.manual_seed(0)
    return Net(
        forward,
        table=nn.Embedding(11, 8),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 8),
        c=nn.Linear(8, 7),
        gain=nn.Parameter(torch.tensor(1.5)),
        shift=nn.Parameter(torch.randn(4, 2, 8)),
    ).double()


class Script:
    """Draws operands. Two with one seed draw alike, whatever the tensors' class."""

    def __init__(self, seed, model):
        self.random, self.parameters, self.made = random.Random(seed), list(model.parameters()), []

    def tensor(self):
        recent = self.made[-4:] * 4
        return self.random.choice(self.everything() + recent)

    def everything(self):
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        return self.parameters + gradients + self.made

    def plain(self, *shape):
        generator = torch.Generator().manual_seed(self.random.randrange(2**30))
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def like(self, x):
        """Of a shape that broadcasts to its own: sharded in any way, or plain."""
        alike = [y for y in self.everything() if y.shape in (x.shape, x.shape[1:], ())]
        plains = [self.plain(*x.shape), self.plain(*x.shape[1:]), self.plain()]
        return self.random.choice([y.clone() for y in self.random.sample(alike, 1)] * 3 + plains)

    def dim(self, x):
        return self.random.randrange(-max(x.dim(), 1), max(x.dim(), 1))

    def index(self, x):
        start = self.random.randrange(len(x))
        return self.random.choice(
            [
                start,
                slice(start, None, 2),
                (..., slice(1, -1)),
                [start, -1] if start < len(x) - 1 else [0],
                self.plain(*x.shape) > 0,
                x > 0.123,
            ]
        )

    def several(self):
        return self.random.sample(self.parameters, 3)

    def trained(self):
        return [p for p in self.parameters if p.grad is not None]


def assign_data(s, _):
    p = s.random.choice(s.parameters)
    p.data = s.random.choice([p.data * 0.5, s.plain(*p.shape), s.like(p) + p, p.flip(s.dim(p))])


def assign_gradient(s, _):
    p = s.random.choice(s.parameters)
    p.grad = s.random.choice([None, s.plain(*p.shape), p - p.mean(), torch.zeros_like(p)])


def share_a_flat_buffer(s, _):
    chosen = s.several()
    flat = nn.utils.parameters_to_vector(chosen)
    nn.utils.vector_to_parameters(flat, chosen)
    return flat


def take_a_step(s, _):
    kind = s.random.choice([torch.optim.SGD, torch.optim.Adam, torch.optim.Adagrad])
    how = s.random.choice([{}, {"foreach": True}, {"fused": True}])
    # A fused kernel reads any strides as if they were contiguous.
    chosen = [p for p in s.trained() if p.is_contiguous() and p.grad.is_contiguous()]
    kind(chosen, 0.1, **how, **({} if kind is torch.optim.SGD else {"eps": 1e-2})).step()


def write_at(s, x):
    index = s.index(x)
    x[index] = s.random.choice([0.25, s.plain(*x[index].shape)])


def foreach(s, _):
    chosen = s.several()
    others = [s.like(p).expand_as(p) for p in chosen]
    torch._foreach_lerp_(chosen, torch._foreach_mul(others, [1.0, 2.0, 3.0]), 0.5)
    return torch.stack(torch._foreach_norm(chosen + others, s.random.choice([1, 2, torch.inf])))


OPERATIONS = [
    # Views
    lambda s, x: x[s.index(x)],
    lambda s, x: x.data,
    lambda s, x: x.detach(),
    lambda s, x: x.view(-1),
    lambda s, x: x.transpose(s.dim(x), s.dim(x)),
    lambda s, x: x.unsqueeze(s.dim(x)),
    lambda s, x: x.chunk(2, s.dim(x))[-1],
    lambda s, x: x.diagonal(),
    lambda s, x: x.data.transpose_(0, -1),
    # Elementwise
    lambda s, x: x * s.like(x),
    lambda s, x: s.like(x) - x,
    lambda s, x: torch.where(x > 0.123, x, s.like(x)),
    lambda s, x: x.sin().clone(),
    lambda s, x: torch.full_like(x, 2) + x.new_ones(x.shape) + x.new_zeros(()),
    lambda s, x: copy.deepcopy(x),
    # Writes
    lambda s, x: x.zero_(),
    lambda s, x: x.fill_(0.5),
    lambda s, x: x.add_(s.like(x), alpha=0.5),
    lambda s, x: x.copy_(s.like(x)),
    lambda s, x: x.clamp_(-0.3, 0.4),
    lambda s, x: x.masked_fill_(s.like(x) > 0.123, 0.75),
    lambda s, x: x.index_fill_(s.dim(x), torch.tensor([0]), 2.0),
    lambda s, x: x.tril_(),
    lambda s, x: x.renorm_(2, 0, 0.5),
    lambda s, x: torch.add(x.clone(), s.like(x), out=x.data),
    lambda s, x: s.plain(*x.shape).mul_(x),
    write_at,
    write_at,
    # Reductions
    lambda s, x: x.sum(),
    lambda s, x: x.mean(s.dim(x), keepdim=s.random.random() < 0.5),
    lambda s, x: x.norm(s.random.choice([1, 2, 3, torch.inf, -torch.inf])),
    lambda s, x: x.norm(dim=s.dim(x)),
    lambda s, x: x.amin(s.dim(x)) + x.max(),
    lambda s, x: (x > 0.123).sum(s.dim(x)).double() + (x > 1.23).any() + (x < 1.23).all(),
    lambda s, x: torch.tensor(
        [x.abs().max().item(), float(x.sum()), bool(x.min() < 0.123)]
    ).double(),
    lambda s, x: torch.tensor(x.tolist(), dtype=x.dtype) + torch.tensor(x.detach().numpy()),
    # With no sharded form
    lambda s, x: x.cumsum(s.dim(x)).softmax(s.dim(x)),
    lambda s, x: x.flatten().sort().values,
    lambda s, x: x.var(correction=0),
    lambda s, x: x.mT @ x,
    # Random
    lambda s, x: x.detach().contiguous().normal_(),
    lambda s, x: x + torch.rand_like(x.contiguous()),
    lambda s, x: nn.init.trunc_normal_(x.contiguous()),
    # On whole parameters
    lambda s, x: nn.utils.clip_grad_norm_(s.trained(), 0.3, s.random.choice([1, 2, torch.inf])),
    lambda s, x: nn.utils.clip_grad_value_(s.trained(), 0.01),
    assign_data,
    assign_gradient,
    share_a_flat_buffer,
    take_a_step,
    foreach,
]


def play(seed, model, step):
    """What each operation gave, and all tensors at the end. An op may fail, as on one device."""
    script, log = Script(seed, model), []
    torch.manual_seed(seed)
    for _ in range(3):
        log.append(("a step", step((torch.randint(11, (8, 4)), torch.randint(7, (8,))))))
        for operation in script.random.choices(OPERATIONS, k=20):
            try:
                with torch.no_grad():
                    result = operation(script, script.tensor())
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                result = error
            if isinstance(result, torch.Tensor) and 0 < result.numel() < 1000:
                script.made.append(result)
            log.append((f"line {operation.__code__.co_firstlineno}", numbers(result)))
    return log + [("the end", numbers(x)) for x in script.everything()]


def numbers(value):
    is_tensor = isinstance(value, torch.Tensor)
    return torch.tensor(value.tolist(), dtype=torch.float64) if is_tensor else value


def check(seed, options):
    reference, model = build(), build()

    def plain_step(batch):
        (loss := reference(*batch)).backward()
        return loss.detach()

    example = torch.randint(11, (8, 4)), torch.randint(7, (8,))
    parallel = shardwright.parallelize(model, example, cluster=cluster(), **options)
    for script in range(4 * seed, 4 * seed + 4):
        expected = play(script, reference, plain_step)
        actual = play(script, model, parallel.forward_backward)
        for (where, ours), (_, theirs) in zip(actual, expected, strict=True):
            is_equal = type(ours) is type(theirs) and (
                not isinstance(ours, torch.Tensor)
                or (ours.shape == theirs.shape and ours.allclose(theirs, 1e-7, 1e-7))
            )
            assert is_equal, f"script {script}, {where}: {ours!r} is not {theirs!r}"
        for each in (reference, model):
            for p, fresh in zip(each.parameters(), build().parameters(), strict=True):
                p.data, p.grad = fresh.data, None


PLANS = [{"mode": "fsdp+tensor"}, {"mode": "data"}, {"mode": "fsdp", "stages": 2}]
PLANS += [{"mode": "random", "seed": seed} for seed in range(5)]


@pytest.mark.parametrize(
    "seed", [0, 1, 2, 3, *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, len(PLANS)))]
)
def test_random_operations_give_one_devices_numbers(ranks, seed):
    ranks(4).run(check, seed, PLANS[seed])
