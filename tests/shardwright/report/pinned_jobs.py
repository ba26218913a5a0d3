"""Models for a pipeline, for experts and for a sequence split, whose pages' pins are planned."""

import torch
from decoder import Decoder, text
from harness import mixtures

import shardwright

# Its loss is chunked. With 20 samples and 4 devices a stage, a split by batch holds only for 1 or 5
# micro-batches.
long_batch = shardwright.Job(lambda: Decoder(65536, 512, 8, layers=4), text(20, 4096, 256))
long_sample = shardwright.Job(lambda: Decoder(256, 256, 2, layers=2), text(1, 65536, 256))
mixture = shardwright.Job(mixtures.by_hand, (torch.zeros(16, 8), torch.zeros(16, 8)))
