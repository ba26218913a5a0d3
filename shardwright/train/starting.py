"""What a run starts from: the model, where its weights are, and the dtypes that they come in."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from costmodel.errors import ShardwrightError
from executor.init.startup import Init, Model
from shardwright.commands.model_spec import HubSpec, ModelSpec, build_model
from shardwright.hf import lora, model_files
from shardwright.job import Job


class StartingPoint(NamedTuple):
    """`parallelize`'s arguments, and for an hf: model its tensors' stored dtypes, by name."""

    model: Model
    weights: Path | None = None
    init: Init = None
    dtypes: dict[str, torch.dtype] | None = None


def starting_point(spec: ModelSpec, job: Job) -> StartingPoint:
    """For a Job that was loaded without weights."""
    if not isinstance(spec, HubSpec):
        return StartingPoint(job.model)
    model = build_model(replace(spec, lora=None).load(weights=False) if spec.lora else job)
    try:
        weights, entries = model_files.sliceable_weights(model, spec.name)
    except ShardwrightError:  # from_pretrained reads any form, or says why it can't
        dtypes = model_files.config_dtypes(model, spec.config())
        return StartingPoint(spec.load().model, dtypes=dtypes)
    dtypes = {name: entry.dtype for name, entry in entries.items()}
    if not spec.lora:
        return StartingPoint(model, weights, dtypes=dtypes)
    return StartingPoint(
        lora.with_adapters(model, spec.lora, dtypes), weights, lora.initialise, dtypes
    )
