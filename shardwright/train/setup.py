"""Prepares a run, once: checks the model, the data and the folder, and finds the plan."""

import contextlib
import dataclasses
import datetime
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from executor.checkpoint import file_format, loading
from executor.init.startup import outline
from executor.launch.failures import user_code
from planner.capture.batch import read_batch
from planner.options import read_options
from planner.plan import plan_file
from planner.plan.words import counted
from planner.rewrites.mixed_precision import HALVES
from shardwright import api
from shardwright.commands.messages import say
from shardwright.commands.model_spec import HubSpec, ModelSpec
from shardwright.commands.request import (
    PreparedJob,
    Request,
)
from shardwright.hf import jobs, model_files
from shardwright.job import Job
from shardwright.plans import Plan
from shardwright.train import metrics, own_files, released_runs, resuming, run_folder
from shardwright.train.batches import Batches, count_batches
from shardwright.train.data.loading import TokenData, load_data
from shardwright.train.data.packing_check import check_layers
from shardwright.train.data.text_tokens import start_tokens
from shardwright.train.loop import Training
from shardwright.train.options import TrainOptions
from shardwright.train.own_files import OwnFiles
from shardwright.train.resuming import RunConfig, SavedRun
from shardwright.train.run_folder import METRICS_FILE, MODEL_FOLDER, PLAN_FILE, REPORT_FILE
from shardwright.train.starting import starting_point
from shardwright.train.weight_decay import DEFAULT_FOR_ADAMW

_DATE = "the date that a chat template gets"


def prepare(
    request: Request, options: TrainOptions, cluster: Cluster, scratch: Path
) -> tuple[Training, Plan]:
    """Checks the command against its folder, and plans. A refusal leaves the folder unchanged."""
    out = options.out
    run_folder.check_out(out)
    given = request.spec(cluster)
    # A Job's file runs first, since it may tell torch which classes of its checkpoint are safe.
    loaded = None if isinstance(given, HubSpec) else given.load(weights=False)
    if saved := _saved_run(out, given):
        request, options = _with_saved_settings(request, options, saved)
    spec = request.spec(cluster)
    if isinstance(spec, HubSpec):
        _check_trainable(spec)
        if not saved:
            spec.announce_random_start()
    date = (saved and saved["recipe"]["fixed"].get(_DATE)) or str(datetime.date.today())
    spec, data = load_data(spec, options, scratch, datetime.date.fromisoformat(date))
    job = data.job_with_example(loaded if loaded and spec == given else spec.load(weights=False))
    start = starting_point(spec, job)  # this fetches the files once, before the ranks need them
    model = outline(start.model)
    if options.pack:
        check_layers(getattr(model, "get_base_model", lambda: model)())
    if saved and job.optimizer is None:
        kind = {"optimizer": saved["recipe"]["fixed"]["the kind of optimizer"]}
        request = dataclasses.replace(request, options=kind | {**request.options})
    workload = PreparedJob(request, cluster, job, model)
    options = _with_steps(_with_weight_decay(options, workload, saved), spec, job, data)
    config = _run_config(workload, spec, options, data, date)
    searched = None if request.plan else workload.search_options()
    dtypes = start.dtypes or {name: x.dtype for name, x in model.named_parameters()}
    halves = {name: dtype for name, dtype in dtypes.items() if dtype in HALVES}
    training = Training(spec, options, workload.optimizer, config, data, halves, scratch, searched)
    _check_data(training, job)
    if saved:
        saved, training = released_runs.migrate(saved, training, workload)
        _check_resumable(training, saved, model)
    own, unproven = _own_files(training, model)

    plan = (saved and _saved_plan(saved, training, workload)) or workload.plan_to_run()
    if saved and saved["plan"] != plan_file.digest(plan):
        warnings.warn(
            "the plan differs from that of the run so far, so rounding and dropout's masks do too.",
            stacklevel=1,
        )
    own.check(run_folder.plan_files_to_write(out, plan))
    with own_files.writing(out, "Change --out."):
        out.mkdir(parents=True, exist_ok=True)
    if not own.is_saved:
        released_runs.keep_copies(unproven, out)
        own.save()
    return training, plan


def _check_trainable(spec: HubSpec) -> None:
    config = spec.config()
    if (task := jobs.task_of(config, spec.trust_remote_code)) is not jobs.CAUSAL:
        raise ShardwrightError(
            f"of hf: models, train takes only causal language models. To train this {task.name}, "
            "write a shardwright.Job with its data."
        )
    if spec.lora and not model_files.has_weights(spec.name):
        raise ShardwrightError(
            f"hf:{spec.name} holds no weights for --lora to adapt. Add them, or leave out --lora."
        )


def _with_weight_decay(
    options: TrainOptions, workload: PreparedJob, saved: SavedRun | None
) -> TrainOptions:
    """None leaves the optimizer one group with torch's default, which a run can't change later."""
    if options.weight_decay is None:
        if saved or not workload.request.model.startswith("hf:"):
            return options
        default = DEFAULT_FOR_ADAMW if workload.optimizer == "adamw" else 0.0
        return dataclasses.replace(options, weight_decay=default)
    if workload.job.optimizer:
        raise ShardwrightError("the Job has its own optimizer. Set --weight-decay there instead.")
    if saved and saved["recipe"]["free"].get("--weight-decay") is None:
        raise resuming.refusal(options.out, "--weight-decay, since it began without")
    return options


def _with_steps(options: TrainOptions, spec: ModelSpec, job: Job, data: TokenData) -> TrainOptions:
    """Turns --epochs into the --steps that they take."""
    if options.steps:
        return options
    epochs = options.epochs or 1
    if data.train:
        steps = epochs * data.train.batch_count()
    elif job.data:
        say("Counting the Job's batches. If its data has no end, give --steps instead")
        with user_code("reading the Job's data"):
            steps = count_batches(job.data, spec.seed, epochs)
    else:
        raise ShardwrightError("--epochs counts passes over data, and there is none. Give --steps.")
    say(f"{counted(epochs, 'epoch')}: {counted(steps, 'step')}")
    return dataclasses.replace(options, steps=steps or 1, epochs=None)  # no batch is refused later


def _own_files(training: Training, model: torch.nn.Module) -> tuple[OwnFiles, list[Path]]:
    """Opens the folder's manifest, and refuses a user's file that the run would overwrite.

    Also returns the files that need a backup copy before they may be replaced.
    """
    out, spec, own = training.options.out, training.spec, OwnFiles(training.options.out)
    hf_contents: dict[Path, bytes] = {}
    if isinstance(spec, HubSpec):
        with tempfile.TemporaryDirectory() as draft:  # which also shows that they can be saved
            training.save_files(model, spec.config(), Path(draft))
            hf_contents = {x: Path(draft, x).read_bytes() for x in own_files.files_in(Path(draft))}
    if os.path.lexists(out / METRICS_FILE) and not metrics.is_ours(out / METRICS_FILE):
        raise own_files.not_ours(out / METRICS_FILE)
    unproven = released_runs.adopt_files(own, training, hf_contents)
    own.check(out / MODEL_FOLDER / name for name in hf_contents)
    own.check(run_folder.weight_files(out, is_hf=bool(hf_contents)))
    if not plan_file.is_plan_file(out / PLAN_FILE):  # or else it may be the plan to come
        own.check([out / PLAN_FILE, out / REPORT_FILE])
    return own, unproven


def _check_data(training: Training, job: Job) -> None:
    """Reads one training batch and one evaluation batch, so that bad data fails early."""
    is_hf = isinstance(training.spec, HubSpec)
    data, eval_data = training.data.train or job.data, training.data.evaluation or job.eval_data
    for name, function in (("data", data), ("eval_data", eval_data)):
        if function is not None:
            with user_code(f"reading the Job's {name}"):
                next(Batches(function, training.spec.seed, name))
    if data is None:
        fix = "Pass --data FILE" if is_hf else "Give the Job a data function"
        warnings.warn(f"no data: every step repeats the example batch. {fix}.", stacklevel=1)
    if training.options.eval_every and eval_data is None:
        fix = "Pass --eval-data FILE" if is_hf else "Give the Job an eval_data function"
        raise ShardwrightError(f"--eval-every has nothing to evaluate on. {fix}.")


def _run_config(
    workload: PreparedJob, spec: ModelSpec, options: TrainOptions, data: TokenData, date: str
) -> RunConfig:
    """The settings to compare on resuming. The keys are stored in checkpoints, so they stay."""
    request, decay = workload.request, options.decay or "none"
    fixed: dict[str, Any] = {}
    free: dict[str, Any] = {
        "--warmup": options.warmup or 0,
        "--decay": decay,
        "--clip": options.clip,
        "--weight-decay": options.weight_decay,
        "--compile": _compiles(workload) or None,
        "--precision": request.plan.precision if request.plan else request.options.get("precision"),
    }
    if decay != "none":
        free["--steps, over which the rate decays,"] = options.steps
    if isinstance(spec, HubSpec):
        fixed["MODEL"] = "hf:"  # its content counts, and not its name
        tokenizer, text, eval_text = data.tokenizer, data.train, data.evaluation
        fixed["--batch"], fixed["--seq"] = read_batch(workload.job.batch).shapes[0]
        fixed |= {"--lora": spec.lora, "--pack": options.pack, _DATE: date}
        fixed["the checksum of the text of --data"] = text and text.text_digest[:8]
        fixed["the checksum of the tokenizer"] = tokenizer and _tokenizer_checksum(tokenizer)
        fixed["the checksum of the tokens of --data"] = text and text.tokens_digest[:8]
        fixed |= resuming.config_settings(spec.config())
        free["the checksum of the text of --eval-data"] = eval_text and eval_text.text_digest[:8]
    else:
        fixed["MODEL"] = f"{spec.path.name}:{spec.name}"  # not its folder, so that a run can move
        free[f"the checksum of {spec.path.name}"] = resuming.digest(spec.path.read_bytes())[:8]
    fixed |= {"--seed": spec.seed, "the kind of optimizer": workload.optimizer}
    search = "" if request.plan else resuming.search_key(workload, fixed)
    modules = resuming.describe_modules(workload.model)
    return RunConfig(fixed, free, modules, search, dict(getattr(spec, "settings", {})))


def _compiles(workload: PreparedJob) -> bool:
    request = workload.request
    if request.plan and "compile" not in request.options:
        return request.plan.compiled
    return read_options(request.options).compiles(workload.cluster)


def _tokenizer_checksum(tokenizer: Any) -> str:
    """Hashes the vocabulary and special ids. The files differ between transformers versions."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    return resuming.digest((vocabulary, start_tokens(tokenizer), tokenizer.eos_token_id))[:8]


def _saved_run(out: Path, spec: ModelSpec) -> SavedRun | None:
    """The run's state from its newest checkpoint, or None for a new run."""
    if not (saved := run_folder.complete_checkpoints(out)):
        return None
    with run_folder.offering_way_back(out):
        run: SavedRun = file_format.read(saved[-1]).values["extra"]
    if not run_folder.is_by_train(saved[-1]):
        raise ShardwrightError(f"train didn't write {saved[-1]}. Choose another --out.")
    return released_runs.migrate_settings(run, spec)


def _with_saved_settings(
    request: Request, options: TrainOptions, saved: SavedRun
) -> tuple[Request, TrainOptions]:
    """Fills in each flag that wasn't given with the saved run's value."""
    recipe, hub_flags, kept = saved["recipe"], request.hub_flags, {}
    own = {**recipe["fixed"], **recipe["free"]}
    if request.model.startswith("hf:") and "--batch" in own:
        given = hub_flags.get("settings", {})
        kept = {key: value for key, value in recipe["settings"].items() if key not in given}
        hub_flags = {"batch": own["--batch"], "seq": own["--seq"], **hub_flags}
        if "lora" not in hub_flags:
            hub_flags["lora"], kept["--lora"] = own.get("--lora"), own.get("--lora") or "none"
        hub_flags["settings"] = {**recipe["settings"], **given}
    searching = {"seed": own["--seed"], "precision": own["--precision"], **request.options}
    names = ("warmup", "decay", "clip", "weight_decay", *["pack"] * bool(options.data))
    flags = {name: f"--{name.replace('_', '-')}" for name in names}
    left_out: dict[str, Any] = {
        name: own.get(x) for name, x in flags.items() if getattr(options, name) is None
    }
    if not request.plan and "precision" not in request.options:
        kept["--precision"] = own["--precision"] or "none"
    kept |= {flags[name]: value or "none" for name, value in left_out.items()}
    if "compile" not in searching:
        searching["compile"], kept["--compile"] = bool(own["--compile"]), own["--compile"] or "none"
    if told := [f"{key} {value}" for key, value in kept.items() if value != "none"]:
        say(f"Keeping the run's {', '.join(told)}")
    request = dataclasses.replace(request, hub_flags=hub_flags, options=searching)
    return request, dataclasses.replace(options, **left_out)


def _check_resumable(training: Training, saved: SavedRun, model: torch.nn.Module) -> None:
    """Refuses a command that can't resume the run. The ranks check weights and a Job's data."""
    out, steps = training.options.out, training.options.steps
    resuming.refuse_changes(saved["recipe"]["fixed"], training.run_config.fixed, out)
    loading.check_model(file_format.read(run_folder.complete_checkpoints(out)[-1]), model, {})
    if (step := saved["progress"]["step"]) > steps:
        raise ShardwrightError(
            f"the run in {out} has taken {step} steps, and this command asks for {steps} in all. "
            "Raise --steps or --epochs to go on, or choose another --out."
        )
    if step == steps:
        say(f"The run has already taken its {step} steps. Raise --steps or --epochs to go on.")
    else:
        resuming.warn_of_changes(saved["recipe"], training.run_config)


def _saved_plan(saved: SavedRun, training: Training, workload: PreparedJob) -> Plan | None:
    """The run's plan, if the search's inputs are the same. A new search may find another."""
    if workload.request.plan or saved["recipe"]["search"] != training.run_config.search:
        return None
    with contextlib.suppress(ShardwrightError):
        plan, job = Plan.load(training.options.out / PLAN_FILE), workload.job
        needs_more_memory = plan.compiled and not _compiles(workload)
        if plan_file.digest(plan) == saved["plan"] and not needs_more_memory:
            api.check_plan(plan, workload.model, job.batch, job.loss_fn, plan.cluster.devices)
            return plan
    return None
