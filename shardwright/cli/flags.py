"""Every argument and flag with its help, once, in the groups that the commands take."""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from shardwright.train.options import DEFAULT_TIMEOUT_S

REQUIRED = Parameter.empty


def argument(usage: str, kind: Any, text: str, name: str, default: Any = REQUIRED) -> Parameter:
    """A positional argument, as the parameter `name` of a typer command."""
    annotation = Annotated[kind, typer.Argument(metavar=usage, help=text, show_default=False)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def flag(
    usage: str, kind: Any, text: str, name: str = "", default: Any = None, **limits: int
) -> Parameter:
    """A flag, as a parameter of a typer command. `usage` is as in `--output,-o FILE`.

    The parameter is named after the flag, unless `name` is given.
    """
    spellings, _, metavar = usage.partition(" ")
    flags = spellings.split(",")
    more: dict[str, Any] = {"metavar": metavar or None, "show_default": False, **limits}
    annotation = Annotated[kind, typer.Option(*flags, help=text, **more)]
    default = False if kind is bool and "/" not in spellings else default
    name = name or flags[0].partition("/")[0].removeprefix("--").replace("-", "_")
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def output(metavar: str, text: str, default: Any = REQUIRED) -> Parameter:
    return flag(f"--output,-o {metavar}", Path, text, default=default)


MODEL = argument(
    "MODEL", str, "hf:NAME_OR_FOLDER for transformers, or FILE.py[:NAME] for a Job.", "model"
)
SAVED_PLAN = argument("PLAN", Path, "A plan file from `shardwright plan -o`.", "plan_file")
PLAN_FILE = flag("--plan FILE", Path, "Run this saved plan, with no search.", "plan_file")
DEVICES = flag(
    "--devices N", int, "Ranks on all nodes. Default: as planned, all GPUs, or 2 CPU ranks.", min=1
)
TRUST_REMOTE_CODE = flag("--trust-remote-code", bool, "hf: run Python code that the model brings.")

# Their names are those of `planner.options.Options`, but for no_alltoall.
SEARCH = (
    flag("--cluster CLUSTER", str, "8xH100, 2x8xA100, 4xcpu or a file. Default: this machine."),
    flag(
        "--mode MODE",
        str,
        "Parallelism. auto (default) searches all kinds. To fix it, give a word for each mesh "
        "axis, as in fsdp+tensor: data (data parallel, DDP), fsdp (FSDP, ZeRO; the stage is "
        "searched), tensor (tensor parallel) or expert (expert parallel). The prefix pipeline+ "
        "adds stages. random is for testing.",
    ),
    flag(
        "--parallelism KEY=N,KEY=N",
        str,
        "Degrees to keep, as in fsdp=4,tp=2: dp (replicas), fsdp, tp, cp, pp and ep. The search "
        "fills in the rest.",
    ),
    flag("--mesh AxB", str, "Device mesh of one stage, such as 8x4. Default: searched."),
    flag("--stages N", int, "Pipeline parallel stages. Default: searched.", min=1),
    flag("--micro-batches N", int, "Gradient accumulation steps. Default: searched.", min=1),
    flag("--schedule 1f1b|interleaved", str, "A pipeline's schedule. Default: searched."),
    flag(
        "--recompute none|selective|full",
        str,
        "Activation checkpointing. Default: searched for each block, op by op.",
    ),
    flag("--precision bf16|fp32|fp8", str, "Mixed precision keeps float32 master weights."),
    flag("--reduce-dtype fp32|bf16", str, "Of gradients under mixed precision. Default: fp32."),
    flag("--compile/--no-compile", bool, "Use torch.compile. Default: on for GPUs."),
    flag("--offload/--no-offload", bool, "CPU offload of the optimizer. Default: searched."),
    flag("--memory SIZE", str, "Memory limit per device, such as 40GiB. Default: all usable."),
    flag(
        "--optimizer NAME",
        str,
        "adamw (default), sgd, momentum, rmsprop or adagrad. Its state counts in memory.",
    ),
    flag(
        "--pin PATTERN=STRATEGY",
        list[str],
        "Fix the sharding of modules or ops, as in 'up=((8,1),(1,1))'. For CPU offload of a "
        """module: 'embed={"device":"cpu"}'. Repeatable.""",
        "pins",
    ),
    flag("--input-splits SPLITS", str, "Fix the sharding of each input, as in '((8,1),(8,))'."),
    flag("--no-alltoall", bool, "Use no all-to-all collective."),
    flag("--time-limit SECONDS", float, "End the search then, with the best plan so far."),
    flag("--seed N", int, "Seeds initial weights, data order and dropout. Default: 0."),
)
# Their names are those of `HubSpec`.
HF_MODEL = (
    flag("--batch N", int, "hf: global batch size, in samples.", min=1),
    flag("--seq N", int, "hf: sequence length, in tokens.", min=1),
    flag("--set KEY=VALUE", list[str], "hf: override a config value. Repeatable.", "settings"),
    flag("--lora RANK", int, "hf: train LoRA adapters of this rank, and freeze the rest.", min=1),
    TRUST_REMOTE_CODE,
)
# Their names are those of `LaunchOptions` and `TrainOptions`.
NODES = (
    flag("--nnodes N", int, "Number of nodes, each of which runs this command.", "nodes", min=1),
    flag("--rdzv-endpoint HOST[:PORT]", str, "Rendezvous address: one of the nodes.", "endpoint"),
)
TRAINING = (
    flag("--steps N", int, "Optimizer steps in all, over all resumes.", min=1),
    flag("--epochs N", int, "Passes over the data, in the place of --steps. Default: 1.", min=1),
    flag("--out FOLDER", Path, "Folder for metrics, checkpoints and weights.", default=REQUIRED),
    flag(
        "--data PATH",
        Path,
        "hf: a file, a folder or a quoted glob of text, JSON Lines or Parquet, compressed or not. "
        "A record has text, messages, or prompt and completion.",
    ),
    flag("--pack", bool, "hf: pack several samples into each sequence. --batch counts those."),
    flag("--lr RATE", float, "Learning rate. Default: the Job's, or 1e-4 with AdamW."),
    flag("--weight-decay X", float, "Spares norms and biases. Default: 0.01 with AdamW."),
    flag("--warmup N", int, "Steps of linear learning rate warm-up.", min=0),
    flag("--decay cosine|linear|none", str, "Learning rate decay to 0, after the warm-up."),
    flag("--clip NORM", float, "Gradient clipping: the largest global norm."),
    flag("--checkpoint-every N", int, "Steps between saves. Default: half an hour.", min=1),
    flag("--eval-data PATH", Path, "hf: evaluation data, in the format of --data."),
    flag("--eval-every N", int, "Steps between evaluations. Default: only at the end.", min=1),
    flag("--tensorboard", bool, "Log the metrics for TensorBoard too."),
    flag(
        "--timeout SECONDS",
        float,
        f"Seconds without progress until a rank counts as hung. Default: {DEFAULT_TIMEOUT_S:g}.",
        "timeout_s",
        DEFAULT_TIMEOUT_S,
    ),
    flag("--max-restarts N", int, "Times to resume after a rank fails.", default=0, min=0),
    *NODES,
)
