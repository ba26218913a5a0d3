"""Parses the MODEL argument into a picklable spec, from which every process loads the same Job."""

import contextlib
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor.init.startup import call_builder
from executor.launch.failures import user_code
from planner.graph.devices import on_cpu
from shardwright.commands.messages import say
from shardwright.commands.seeding import seed_everything
from shardwright.hf import jobs, lora, model_files
from shardwright.job import Job

JOB_MODULE = "shardwright_job"


@dataclass(frozen=True)
class FileSpec:
    """`FILE.py[:NAME]`."""

    path: Path
    name: str = "job"
    seed: int = 0

    def load(self, *, weights: bool = True) -> Job:
        """Runs the file and returns its Job. `weights` is unused: the Job builds what it builds."""
        seed_everything(self.seed)
        names = _run_file(self.path)
        job = names.get(self.name)
        if isinstance(job, Job):
            return job
        found = f"a {type(job).__name__}, not a Job" if self.name in names else "not defined"
        others = [f"{self.path}:{name}" for name, value in names.items() if isinstance(value, Job)]
        fix = (
            f"Use {' or '.join(others)}."
            if others
            else f"Add: {self.name} = shardwright.Job(model=..., batch=...)"
        )
        raise ShardwrightError(f"in {self.path}, {self.name!r} is {found}. {fix}")


@dataclass(frozen=True)
class HubSpec:
    """`hf:NAME_OR_FOLDER`, with its flags."""

    name: str
    batch: int = 8
    seq: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    seed: int = 0
    lora: int | None = None  # the adapters' rank

    def config(self) -> Any:
        """The model's config, with the settings applied."""
        return model_files.load_config(self.name, self.settings, self.trust_remote_code)

    def load(self, *, weights: bool = True) -> Job:
        """The model's Job. Without `weights`, it builds on the meta device and fetches none."""
        seed_everything(self.seed)
        job = jobs.job_from_config(
            config := self.config(),
            batch=self.batch,
            seq=self.seq,
            checkpoint=self.name if weights and model_files.has_weights(self.name) else None,
            device="cpu" if weights else "meta",
            trust_remote_code=self.trust_remote_code,
            seed=self.seed,
        )
        if not (rank := self.lora):
            return job
        if jobs.task_of(config, self.trust_remote_code) is not jobs.CAUSAL:
            raise ShardwrightError("--lora is for causal language models. Use peft in a Job.")

        def adapted() -> torch.nn.Module:
            model = job.model()
            return lora.with_adapters(model, rank, model_files.config_dtypes(model, config))

        return replace(job, model=adapted)

    def announce_random_start(self) -> None:
        """Says so if the folder has no weights, so that the model is initialised at random."""
        if not model_files.has_weights(self.name):
            model_files.refuse_unreadable_weights(self.name)
            say(
                f"hf:{self.name} holds no weights, so it starts from random ones, drawn from "
                f"--seed {self.seed}"
            )


ModelSpec = FileSpec | HubSpec


def parse_model(text: str, *, seed: int, devices: int, hub_flags: Mapping[str, Any]) -> ModelSpec:
    """The spec that `text` names. `hub_flags` holds those of HubSpec's fields that were given."""
    if text.startswith("hf:"):
        name = text.removeprefix("hf:")
        if not name:
            raise ShardwrightError("hf: needs a name or a folder, as in hf:openai-community/gpt2.")
        default_batch = -(-HubSpec.batch // devices) * devices
        folder = str(Path(name).expanduser()) if name.startswith("~") else name
        return HubSpec(folder, seed=seed, **{"batch": default_batch, **hub_flags})
    file, name = (text, "job") if text.endswith(".py") else text.rpartition(":")[::2]
    if not file.endswith(".py"):
        raise ShardwrightError(
            f"MODEL is FILE.py[:NAME] or hf:NAME_OR_FOLDER, not {text!r}. "
            f"For a transformers model, write hf:{text}"
        )
    if not Path(file).is_file():
        raise ShardwrightError(f"there is no file {file}. Check the path.")
    if hub_flags:
        raise ShardwrightError(
            "--batch, --seq, --set, --lora and --trust-remote-code are for hf: models. "
            f"Change the Job in {file} instead."
        )
    return FileSpec(Path(file), name or "job", seed)


def build_model(job: Job) -> torch.nn.Module:
    """Call the Job's model function."""
    with user_code("building the model"), on_cpu():
        return call_builder(job.model)


def _run_file(path: Path) -> dict[str, Any]:
    """Runs a job file as Python runs a script, and returns its globals."""
    sys.dont_write_bytecode = True  # for good: the job may import a sibling at any later time
    folder = path.resolve().parent
    sys.path.insert(0, str(folder))
    spec = importlib.util.spec_from_file_location(JOB_MODULE, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[JOB_MODULE] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]  # a file that parses flags must not see ours
    try:
        # Where there is a GPU, the libraries that the file imports may need their tensors on it.
        devices = contextlib.nullcontext() if torch.cuda.is_available() else on_cpu()
        with user_code(f"loading {path}{_name_clashes(folder)}"), devices:
            spec.loader.exec_module(module)
    finally:
        sys.argv = arguments
    return vars(module)


def _name_clashes(folder: Path) -> str:
    """A note for errors, if one of our packages hides a file beside the job."""
    hidden = [x for x in ("costmodel", "planner", "executor") if (folder / f"{x}.py").exists()]
    return "".join(f" (Shardwright's package {x} hides your {x}.py; rename it)" for x in hidden)
