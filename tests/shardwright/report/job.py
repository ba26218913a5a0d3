"""The models whose plans the report's tests show."""

import torch
import torch.nn.functional as F
from torch import nn

import shardwright

MARKUP = "</script><img src=x onerror=alert(1)>"
SHELL = 'it\'s $(touch ran) `touch ran` "q" \\n &lt; [a]*'
WIDTH, HEADS, BLOCKS, CLASSES = 768, 6, 3, 4001


class Halve(torch.autograd.Function):
    """No rule knows a backward of the user's own."""

    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(x).split(WIDTH, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))  # so the first block, too, returns a gradient
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.odd = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in (MARKUP, SHELL)})
        self.head = nn.Linear(WIDTH, CLASSES, bias=False)

    def forward(self, x, labels):
        x = self.blocks(x * self.gain)
        x = self.odd[MARKUP](x)  # </script><img src=x onerror=alert(2)>
        x = Halve.apply(self.odd[SHELL](x))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class Unrolled(nn.Module):
    """Its weight feeds every step, and every step feeds the stack."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x):
        states = [x]
        for _ in range(70):
            states.append(states[-1] @ self.weight)
        return torch.stack(states).mean()


class Lean(nn.Module):
    """Its labels are flattened twice under micro-batches: whole, to count them, and by rows."""

    def __init__(self):
        super().__init__()
        self.table, self.stem = nn.Embedding(64, 16), nn.Linear(16, 16)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(3))
        )

    def forward(self, ids, labels):
        scores = self.blocks(self.stem(self.table(ids)))
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


class Tied(nn.Module):
    """In a pipeline, its table is in the first and last stages, and its rows skip the others."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(64, 256)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(8))
        )
        self.odd = nn.ModuleDict({MARKUP: nn.Linear(256, 256)})

    def forward(self, ids, labels):
        rows = self.table(ids)
        scores = F.linear(self.odd[MARKUP](self.blocks(rows) + rows), self.table.weight)
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


tied = shardwright.Job(Tied, tuple(torch.zeros(16, 2048, dtype=torch.long) for _ in range(2)))
PIPED = {"cluster": "4x2xH100", "stages": 4, "micro_batches": 8, "schedule": "1f1b"}
PIPED["mode"] = "data"  # with no weights to gather, no pass starts before its message arrives
lean = shardwright.Job(Lean, tuple(torch.zeros(16, 4, dtype=torch.long) for _ in range(2)))
LEAN = {"cluster": "2xH100", "micro_batches": 4, "recompute": "full", "precision": "bf16"}
job = shardwright.Job(Model, (torch.zeros(8, 128, WIDTH), torch.zeros(8, 128, dtype=torch.long)))
unrolled = shardwright.Job(Unrolled, torch.ones(2, 4))
small = shardwright.Job(lambda: nn.Linear(4, 4), (torch.ones(2, 4),) * 2, loss_fn=F.mse_loss)
