"""The `shardwright` command: its subcommands, what they print, and the exit status.

torch takes seconds to import, so each subcommand imports its code once its flags are checked.
"""

import atexit
import gc
import importlib.metadata
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from costmodel.errors import ShardwrightError
from shardwright.cli import flag_values, flags
from shardwright.cli.flags import argument, flag
from shardwright.commands import messages
from shardwright.commands.launch_options import LaunchOptions
from shardwright.train.options import TrainOptions

if TYPE_CHECKING:
    from shardwright.commands.request import Request

FAILED, BAD_INPUT = 1, 2
# click's, which newer versions of typer carry inside and don't export.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Find the fastest mix of data, FSDP, tensor, sequence, expert and pipeline parallelism "
    "for a PyTorch model, and train with it.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("shardwright", importlib.metadata.version("shardwright"))
        raise typer.Exit


@app.callback()
def _own_flags(
    version: bool = typer.Option(
        False, "--version", help="Print the version and exit.", callback=_print_version
    ),
) -> None:
    """Takes the flags that come before a subcommand."""


def _command(*parameters: inspect.Parameter) -> Callable[[Callable[..., None]], None]:
    """Registers a subcommand, which gets the values of these flags as keyword arguments."""

    def register(function: Any) -> None:
        function.__signature__ = inspect.Signature(parameters)
        function.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command()(function)

    return register


@_command(
    flags.MODEL,
    flags.output("FILE", "Save the plan to this file.", default=None),
    flag("--report FILE", Path, "Also write the report, such as report.html."),
    flag("--json", bool, "Print the summary as JSON.", "as_json"),
    flag("--outputs NAME,NAME", str, "Large outputs that a call must return, such as logits."),
    flag(
        "--for torchtitan|megatron",
        str,
        "hf: search only what that framework can run, and print its arguments.",
        "framework",
    ),
    *flags.SEARCH,
    *flags.HF_MODEL,
)
def plan(
    output: Path | None,
    report: Path | None,
    as_json: bool,
    outputs: str | None,
    framework: str | None,
    **given: Any,
) -> None:
    """Search for a plan and print it. Needs no GPU."""
    model = given["model"]
    inputs = [model.partition(":")[0], f"{model.removeprefix('hf:')}/config.json", given["cluster"]]
    if output is not None:
        _check_output("-o", output, inputs)
    if report is not None:
        from shardwright.report.output import check_target, write_report

        _check_output("--report", report, inputs)
        check_target(report)
        if output is not None and output.resolve() == report.resolve():
            raise ShardwrightError(f"-o and --report both name {output}. Give each its own file.")
    with messages.stdout_to_stderr():
        request = _request(given)
        names = outputs.replace(",", " ").split() if outputs else None
        if framework is None:
            found = request.load(request.cluster()).plan(interruptible=True, outputs=names)
            view: Any = found
        else:
            from shardwright.frameworks.command import plan_for

            view = plan_for(framework, request, names)
            found = view.plan
    if output is not None:
        found.save(output)
    try:
        print(json.dumps(view.summary(), indent=2) if as_json else view, flush=True)
    finally:  # also when the output goes to a reader that has stopped, such as head
        if report is not None:
            write_report([(output or "", found)], report)


@_command(
    flags.MODEL,
    flag("--gpus NAME,NAME", str, "GPU types, as in H100,A100-80GB. Default: as priced, or H100."),
    flag("--tokens COUNT", str, "Tokens to train on, such as 100B or 1.5T."),
    flag("--days DAYS", float, "The deadline for --tokens. Without it, any cluster that fits."),
    flag("--price GPU=PRICE", list[str], "Of one GPU-hour, as in H100=2.5. Repeatable.", "prices"),
    flag("--report FILE", Path, "Also draw days against cost, in a page such as size.html."),
    flag("--json", bool, "Print the clusters as JSON, the best first.", "as_json"),
    *(each for each in flags.SEARCH if each.name != "cluster"),
    *flags.HF_MODEL,
)
def size(report: Path | None, as_json: bool, **given: Any) -> None:
    """Find the smallest cluster that fits, or finishes in time."""
    from shardwright.sizing.question import read_question

    question = read_question(given["gpus"], given["tokens"], given["days"], given["prices"] or ())
    if report is not None:
        _check_output("--report", report, [])
        if report.suffix.lower() != ".html":
            raise ShardwrightError(f"--report {report} is a page. End its name in .html.")
    with messages.stdout_to_stderr():
        request = _request(given | {"cluster": None})
        from shardwright.sizing.command import run_size

        answer = run_size(request, question)
    from shardwright.sizing.page import write_page
    from shardwright.sizing.views import alerts, size_text

    if report is not None:
        write_page(answer, report)
    for alert in alerts(answer) if as_json else ():
        messages.say(f"warning: {alert}")
    rows = [each.figures() for each in answer.best]
    print(json.dumps(rows, indent=2) if as_json else size_text(answer))


@_command(
    flags.SAVED_PLAN,
    argument("OP_OR_MODULE", str, "A name or a glob. Default: the whole plan.", "subject", None),
)
def explain(plan_file: Path, subject: str | None) -> None:
    """Say how a plan shards a module or an op, and why."""
    from shardwright.plans import Plan
    from shardwright.report.explain import explain

    print(explain(Plan.load(plan_file), subject))


@_command(
    flags.SAVED_PLAN,
    argument("OTHER", Path, "A second plan, to compare with the first.", "other", None),
    flags.output("FILE", "NAME.html (page), NAME.dot (Graphviz) or NAME.json (Chrome trace)."),
)
def report(plan_file: Path, other: Path | None, output: Path) -> None:
    """Draw a saved plan as an HTML page, a graph or a trace."""
    from shardwright.plans import Plan
    from shardwright.report.output import write_report

    files = [plan_file, other] if other else [plan_file]
    _check_output("-o", output, files)
    write_report([(file, Plan.load(file)) for file in files], output)


@_command(flags.MODEL, flags.PLAN_FILE, flags.DEVICES, *flags.SEARCH, *flags.HF_MODEL)
def verify(**given: Any) -> None:
    """Compare a plan's loss and gradients with one process's."""
    request = _request(given)
    from shardwright.verify.command import run_verify

    print(run_verify(request))


@_command(
    flags.MODEL, *flags.TRAINING, flags.PLAN_FILE, flags.DEVICES, *flags.SEARCH, *flags.HF_MODEL
)
def train(**given: Any) -> None:
    """Plan, launch the ranks, and train or resume."""
    options, request = TrainOptions(**_values(flags.TRAINING, given)), _request(given)
    from shardwright.train.command import run_train

    text, stop_signal = run_train(request, options)
    if text:
        (messages.say if stop_signal else print)(text)
    if stop_signal:
        raise typer.Exit(128 + stop_signal)


@_command(
    argument("FOLDER", Path, "A run's --out, or one checkpoint.", "folder"),
    flags.output("MODEL_FOLDER", "The folder to write the weights to."),
    flag("--merge", bool, "Of a --lora run: write a whole model, and not the adapter."),
    flag("--dtype bf16|fp16|fp32", str, "Of the weights. Default: the dtype that came in."),
    flags.TRUST_REMOTE_CODE,
)
def export(
    folder: Path, output: Path, merge: bool, dtype: str | None, trust_remote_code: bool
) -> None:
    """Convert a checkpoint to safetensors, or for from_pretrained."""
    from shardwright.train.export import run_export

    print(run_export(folder, output, trust_remote_code, merge, dtype))


@_command(
    argument("FILE", list[Path], "nccl-tests output to fit. Nothing is run.", "files", None),
    flags.output("FILE", "The cluster file to write."),
    flag("--cluster CLUSTER", str, "With FILE: the GPUs, such as 2x8xH100. Default: as listed."),
    flag("--devices N", int, "Ranks on all nodes. Default: all GPUs, or 2 CPU ranks.", min=1),
    *flags.NODES,
)
def calibrate(
    files: list[Path] | None, output: Path, cluster: str | None, devices: int | None, **nodes: Any
) -> None:
    """Benchmark this hardware and write its cluster file."""
    from shardwright.calibration.command import run_calibrate

    _check_output("-o", output, [*(files or ()), cluster])
    if text := run_calibrate(output, files or [], cluster, devices, LaunchOptions(**nodes)):
        print(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. `arguments` default to `sys.argv`'s."""
    if arguments is None and sys.argv[1:2] in (["plan"], ["size"]):
        # The process is ours and short-lived. Garbage collection would walk torch's million
        # objects many times during the imports, and again at exit.
        gc.disable()
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    command = typer.main.get_command(app)
    try:
        with messages.warnings_as_lines():
            return command.main(arguments, "shardwright", standalone_mode=False) or 0
    except UsageError as error:
        name = error.ctx.command_path if error.ctx else "shardwright"
        messages.say_error(f"{error.format_message()}\nSee: {name} --help")
        return BAD_INPUT
    except ShardwrightError as error:
        messages.say_error(str(error))
        return BAD_INPUT
    except Exception as error:
        from executor.launch.failures import RunFailed

        if not isinstance(error, RunFailed | OSError):
            raise  # a bug here, and its report needs the traceback
        messages.say_error(str(error))
        return FAILED


def _request(given: Mapping[str, Any]) -> "Request":
    """Parses and checks MODEL and the search's and hf: flags. Only then is torch imported."""
    from planner.options import Options
    from shardwright.plans import Plan

    options, hub_flags = _values(flags.SEARCH, given), _values(flags.HF_MODEL, given)
    plan_file = given.get("plan_file")
    searching = [name for name in options if name not in ("seed", "compile")]
    if plan_file is not None and searching:
        listed = ", ".join(f"--{x.replace('pins', 'pin').replace('_', '-')}" for x in searching)
        raise ShardwrightError(f"--plan leaves nothing to search. Leave out either it or {listed}.")
    if options.pop("no_alltoall", False):
        options["alltoall"] = False
    Options(**options)
    plan = None if plan_file is None else Plan.load(plan_file)
    from shardwright.commands.request import Request

    return Request(given["model"], hub_flags, options, plan, given.get("devices"))


def _values(group: Iterable[inspect.Parameter], given: Mapping[str, Any]) -> dict[str, Any]:
    """The parsed values of those flags of `group` that were given, by name."""
    names = [each.name for each in group if given[each.name] not in (each.default, [])]
    return {name: flag_values.PARSERS.get(name, lambda x: x)(given[name]) for name in names}


def _check_output(option: str, output: Path, inputs: Sequence[str | Path | None]) -> None:
    """Refuses an output path that can't be written or is an input, before any long work."""
    given = f"{option} {output}"
    if output.is_dir():
        raise ShardwrightError(f"{given} is a folder. Name a file in it.")
    if not output.parent.is_dir():
        raise ShardwrightError(f"{given}: there is no folder {output.parent}. Create it first.")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ShardwrightError(f"{given} can't be written. Choose another place.")
    if output.resolve() in [Path(name).resolve() for name in inputs if name]:
        raise ShardwrightError(f"{given} would overwrite an input. Choose another name.")
