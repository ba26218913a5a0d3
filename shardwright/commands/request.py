"""From a command's flags to a plan: which cluster, which model, which optimizer, and the search."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from costmodel.cluster import AMPERE, Cluster
from costmodel.cluster_file import load_cluster
from costmodel.errors import ShardwrightError
from costmodel.memory import FUSED_ADAMW
from executor.init.startup import outline
from executor.launch.hardware import local_cluster
from planner.graph.kinds import LOSS
from planner.limits import check_devices
from planner.options import BF16, FP32, read_options
from planner.rewrites.mixed_precision import HALVES
from shardwright import api
from shardwright.commands import messages
from shardwright.commands.model_spec import HubSpec, ModelSpec, build_model, parse_model
from shardwright.commands.optimizers import is_fused, optimizer_kind
from shardwright.job import Job
from shardwright.plans import Plan

DEFAULT_CPU_RANKS = 2
RANK_BYTES = 256 * 2**20  # a process that has imported torch takes at least this


@dataclass(frozen=True)
class Request:
    """MODEL and the flags that the commands share. The mappings hold only what the user gave."""

    model: str
    hub_flags: Mapping[str, Any]  # fields of HubSpec
    options: Mapping[str, Any]  # of the search
    plan: Plan | None = None
    devices: int | None = None

    @property
    def names_cluster(self) -> bool:
        return self.plan is not None or "cluster" in self.options

    def cluster(self) -> Cluster:
        """The cluster of --plan or --cluster, or else this machine with --devices ranks."""
        if not self.names_cluster:
            default = None if torch.cuda.is_available() else DEFAULT_CPU_RANKS
            return local_cluster(self.devices or default)
        if self.plan is not None:
            cluster, source = self.plan.cluster, "the plan is for"
        else:
            cluster, source = (
                check_devices(load_cluster(self.options["cluster"])),
                "the cluster has",
            )
        if self.devices not in (None, cluster.devices):
            raise ShardwrightError(
                f"--devices is {self.devices}, but {source} {cluster.devices} devices. "
                f"Leave out --devices, or plan for {self.devices}."
            )
        return cluster

    def runnable_cluster(self) -> Cluster:
        """As `cluster`, but refused unless this machine can start a rank for each device."""
        cluster = self.cluster()
        here = local_cluster(cluster.devices)  # refuses more ranks than GPUs
        if here.device.memory_bytes < RANK_BYTES:
            raise ShardwrightError(
                f"this machine has too little memory for {cluster.devices} ranks. Lower --devices."
            )
        return cluster

    def spec(self, cluster: Cluster) -> ModelSpec:
        """MODEL, parsed. The default batch size is a multiple of the cluster's device count."""
        seed = self.options.get("seed", 0)
        return parse_model(self.model, seed=seed, devices=cluster.devices, hub_flags=self.hub_flags)

    def load(self, cluster: Cluster) -> "PreparedJob":
        """Loads the Job and builds its model on the meta device. No weights are downloaded."""
        spec = self.spec(cluster)
        job = spec.load(weights=False)
        model = build_model(job) if isinstance(spec, HubSpec) else outline(job.model)
        return PreparedJob(self, cluster, job, model)


@dataclass(frozen=True)
class PreparedJob:
    """A request with its Job loaded, and its model built without weights: all that a plan needs."""

    request: Request
    cluster: Cluster
    job: Job
    model: torch.nn.Module

    def __post_init__(self) -> None:
        request, precision = self.request, self._precision()
        if precision != request.options.get("precision"):
            options = {**request.options, "precision": precision}
            object.__setattr__(self, "request", dataclasses.replace(request, options=options))

    def _precision(self) -> str | None:
        """The option, or its default. A resumed run gives its own, even if that is None."""
        request, device = self.request, self.cluster.device
        if (given := request.options.get("precision")) == FP32:
            # Where it changes nothing, runs store None.
            tensors = (*self.model.parameters(), *self.model.buffers())
            return FP32 if any(x.dtype in HALVES for x in tensors) else None
        has_bf16 = device.kind == "cuda" and device.capability >= AMPERE
        if "precision" in request.options or request.plan or not has_bf16:
            return given
        spec = request.model.startswith("hf:") and request.spec(self.cluster)
        return BF16 if isinstance(spec, HubSpec) and _is_16_bit(spec.config()) else None

    @functools.cached_property
    def optimizer(self) -> str:
        """The kind that trains: that of the Job's own optimizer, of --plan, or of --optimizer."""
        request = self.request
        asked = request.options.get("optimizer")
        if self.job.optimizer is None:
            return (request.plan.optimizer if request.plan else asked or "adamw").removeprefix(
                "fused_"
            )
        kind = optimizer_kind(self.job, self.model)
        if asked and asked.removeprefix("fused_") != kind:
            raise ShardwrightError(
                f"--optimizer is {asked}, but the Job has its own, which counts as {kind}. "
                "Leave out --optimizer."
            )
        return kind

    def plan_to_run(self) -> Plan:
        """For `train` and `verify`, which need a loss and read no other output."""
        plan = self.plan(outputs=False)
        if all(op.kind != LOSS for op in plan.program.ops):
            raise ShardwrightError(
                "the model returns no scalar loss. Give the batch its labels, or the Job a "
                "loss_fn=, which is called with the output and the target."
            )
        return plan

    def search_options(self) -> dict[str, Any]:
        """The request's, with its cluster and the optimizer that will run."""
        given, optimizer = self.request.options, self.optimizer
        has_offload = any(pin.on_host for pin in read_options(given).parsed_pins)
        if optimizer == "adamw" and is_fused(self.job, self.model, has_offload):
            optimizer = FUSED_ADAMW
        return {**given, "cluster": self.cluster, "optimizer": optimizer}

    def plan(self, *, interruptible: bool = False, **fixed: Any) -> Plan:
        """The plan of --plan, checked against the model, or else the result of a search."""
        request, job, options = self.request, self.job, self.search_options()
        optimizer = options["optimizer"]
        if request.plan is not None:
            api.check_plan(request.plan, self.model, job.batch, job.loss_fn, self.cluster.devices)
            if request.plan.optimizer not in (optimizer, self.optimizer):
                warnings.warn(
                    f"the plan's memory counts {request.plan.optimizer}, but the Job's optimizer "
                    f"is like {optimizer}. Plan again for a true estimate.",
                    stacklevel=1,
                )
            return request.plan
        messages.say(f"Planning for {self.cluster.name}")
        options |= fixed
        with messages.progress_as_lines():
            return api.find_plan(self.model, job.batch, job.loss_fn, options, interruptible)


def _is_16_bit(config: Any) -> bool:
    """A multimodal config may name its dtype only in its parts."""
    dtype = config.dtype or config.get_text_config().dtype
    return str(dtype).removeprefix("torch.") in ("bfloat16", "float16")
