"""Two Jobs with nothing to fold: transformers whose layers all differ in width."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from shardwright import Job

FIRST_WIDTH, GROWTH, HEADS = 1024, 16, 8
ROWS, TOKENS, VOCABULARY = 64, 512, 32_000


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.widen = nn.Linear(width, width + GROWTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            part(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        wider: torch.Tensor = self.widen(x + self.down(F.gelu(self.up(self.mlp_norm(x)))))
        return wider


class Widening(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        widths = [FIRST_WIDTH + GROWTH * index for index in range(layers + 1)]
        with torch.device("meta"):
            self.embedding = nn.Embedding(VOCABULARY, widths[0])
            self.layers = nn.Sequential(*map(Layer, widths[:-1]))
            self.head = nn.Linear(widths[-1], VOCABULARY)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.layers(self.embedding(tokens)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _job(layers: int) -> Job:
    batch = tuple(torch.zeros(ROWS, TOKENS, dtype=torch.long) for _ in range(2))
    return Job(model=functools.partial(Widening, layers), batch=batch)


small, large = _job(8), _job(80)
