"""All that `train` does once, before the ranks train: check the input and the folder, and plan."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from executor import checkpoint_files, checkpoint_loading
from planner import plan_file
from planner.capture.batch import read_batch
from planner.plan import Plan
from shardwright import api, commands, hf, hf_files, resuming, run_folder
from shardwright.batches import Batches
from shardwright.commands import Request
from shardwright.job import Job
from shardwright.model_spec import HubSpec, ModelSpec, user_code
from shardwright.resuming import Recipe
from shardwright.run_folder import PLAN_FILE, REPORT_FILE
from shardwright.text_data import TextBatches
from shardwright.text_files import scan
from shardwright.train import Progress, Training, model_and_weights
from shardwright.train_options import TrainOptions


def prepare(
    request: Request, options: TrainOptions, cluster: Cluster
) -> tuple[Training, Plan | Progress]:
    """The plan to train with, or the progress of a run that has no step left to take."""
    out = options.out
    run_folder.check_out(out)
    spec = request.spec(cluster)
    job = spec.load(weights=False)
    tokenizer, text, eval_text = _tokenizer_and_texts(spec, job, options)
    model, _ = model_and_weights(spec, job)  # fetches the files once, before the ranks need them
    optimizer = commands.optimizer_of(request, job, model)
    training = Training(
        spec, options, optimizer, text=text, eval_text=eval_text, tokenizer=tokenizer
    )
    _check_data(training, job)
    training = dataclasses.replace(training, recipe=_recipe(request, cluster, training, job, model))
    saved = _saved_run(training, model)
    if saved and saved["progress"]["step"] == options.steps:
        return training, Progress(**saved["progress"])

    plan = _former_plan(saved, training, job, model) if saved and not request.plan else None
    plan = plan or commands.plan_of(request, cluster, job, model, optimizer)
    if saved and saved["plan"] != plan_file.digest(plan):
        warnings.warn(
            "the plan differs from that of the run so far, so rounding and dropout's masks do too.",
            stacklevel=1,
        )
    if plan.optimizer.removeprefix("fused_") != optimizer:
        warnings.warn(
            f"the plan's memory counts {plan.optimizer}, but the Job's optimizer is like "
            f"{optimizer}. Plan again for a true estimate.",
            stacklevel=1,
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardwrightError(f"can't create {out}: {error.strerror}. Change --out.") from None
    from shardwright.report.output import write_report  # the ranks import this module, not that

    plan.save(out / PLAN_FILE)
    write_report([(PLAN_FILE, plan)], out / REPORT_FILE)
    return training, plan


def _tokenizer_and_texts(
    spec: ModelSpec, job: Job, options: TrainOptions
) -> tuple[Any, TextBatches | None, TextBatches | None]:
    if not isinstance(spec, HubSpec):
        for name, path in (("data", options.data), ("eval_data", options.eval_data)):
            if path is not None:
                raise ShardwrightError(
                    f"--{name.replace('_', '-')} is for hf: models. "
                    f"Give the Job a function as its {name} instead."
                )
        return None, None, None
    config = spec.config()
    if (task := hf.task_of(config, spec.trust_remote_code)) is not hf.CAUSAL:
        raise ShardwrightError(
            f"of hf: models, train takes only causal language models. To train this {task.name}, "
            "write a shardwright.Job with its data."
        )
    tokenizer = hf_files.load_tokenizer(spec.name, spec.trust_remote_code)
    vocabulary = config.get_text_config().vocab_size
    if tokenizer is None and (data := options.data or options.eval_data):
        tokenizer = hf_files.import_transformers().ByT5Tokenizer(extra_ids=0)
        if hf_files.has_weights(spec.name) or vocabulary < len(tokenizer):
            raise ShardwrightError(
                f"hf:{spec.name} has no tokenizer to read {data} with. Add its tokenizer's files."
            )
        warnings.warn(f"hf:{spec.name} has no tokenizer, so each byte is a token.", stacklevel=1)
    rows, length = job.batch["input_ids"].shape

    def batches(path: Path | None, is_for_evaluation: bool) -> TextBatches | None:
        if path is None:
            return None
        return TextBatches(scan(path), tokenizer, rows, length, vocabulary, is_for_evaluation)

    return tokenizer, batches(options.data, False), batches(options.eval_data, True)


def _check_data(training: Training, job: Job) -> None:
    is_hf = isinstance(training.spec, HubSpec)
    data, eval_data = training.text or job.data, training.eval_text or job.eval_data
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


def _recipe(
    request: Request, cluster: Cluster, training: Training, job: Job, model: torch.nn.Module
) -> Recipe:
    spec, options, schedule = training.spec, training.options, training.options.schedule
    shapes = read_batch(job.batch).shapes
    fixed: dict[str, Any] = {}
    free: dict[str, Any] = {
        "--warmup": schedule.warmup,
        "--decay": schedule.decay,
        "--clip": options.clip,
        "--compile": options.compiles or None,
        "--precision": request.plan.precision if request.plan else request.options.get("precision"),
    }
    if schedule.decay != "none":
        free["--steps, over which the rate decays,"] = options.steps
    # Only the last part of a path counts, so that a run can move to another machine.
    if isinstance(spec, HubSpec):
        fixed["MODEL"] = f"hf:{Path(spec.name).absolute().name}"
        fixed["--batch"], fixed["--seq"] = shapes[0]
        fixed["the checksum of --data"] = training.text and training.text.file.digest[:8]
        fixed |= resuming.config_settings(spec.config())
        eval_text = training.eval_text
        free["the checksum of --eval-data"] = eval_text and eval_text.file.digest[:8]
    else:
        fixed["MODEL"] = f"{spec.path.name}:{spec.name}"
        free[f"the checksum of {spec.path.name}"] = resuming.digest(spec.path.read_bytes())[:8]
    fixed |= {"--seed": spec.seed, "the kind of optimizer": training.optimizer}
    modules = resuming.describe_modules(model)
    trained = [parameter.requires_grad for parameter in model.parameters()]
    searched = sorted(request.options.items()), cluster, shapes, modules, trained, fixed
    return Recipe(fixed, free, modules, resuming.digest(searched) if request.plan is None else "")


def _saved_run(training: Training, model: torch.nn.Module) -> Mapping[str, Any] | None:
    """What the newest checkpoint says of the run so far, if this command can carry it on."""
    out, steps = training.options.out, training.options.steps
    if not (saved := run_folder.whole_checkpoints(out)):
        return None
    with run_folder.offering_way_back(out):
        checkpoint = checkpoint_files.read(saved[-1])
    run: Mapping[str, Any] = checkpoint.values["extra"]
    if not {"recipe", "progress"} <= run.keys():
        raise ShardwrightError(f"train didn't write {saved[-1]}. Choose another --out.")
    resuming.refuse_changes(run["recipe"], training.recipe, out)
    checkpoint_loading.check_model(checkpoint, model, {})
    if (step := run["progress"]["step"]) > steps:
        raise ShardwrightError(
            f"the run in {out} has taken {step} steps, and --steps, which counts them all, is "
            f"{steps}. Raise it to go on, or choose another --out."
        )
    if step < steps:
        resuming.warn_of_changes(run["recipe"], training.recipe)
    return run


def _former_plan(
    saved: Mapping[str, Any], training: Training, job: Job, model: torch.nn.Module
) -> Plan | None:
    """A search takes time, and under a time limit it may not find the same plan again."""
    if saved["recipe"]["search"] == training.recipe.search:
        with contextlib.suppress(ShardwrightError):
            plan = Plan.load(training.options.out / PLAN_FILE)
            if plan_file.digest(plan) == saved["plan"]:
                api.check_plan(plan, model, job.batch, job.loss_fn, plan.cluster.devices)
                return plan
    return None
