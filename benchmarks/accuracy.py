"""Compare predicted times with times that others measured on GPUs.

    python -m benchmarks.accuracy FILE.csv [--plot FILE.png] [--jobs N]

FILE holds collectives, training runs or rankings of plans, as docs/accuracy.md describes.
"""

import argparse
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple, TypeVar

from benchmarks.accuracy_collectives import Call, left_out_s, predicted_s
from benchmarks.accuracy_steps import RANKINGS, Prediction, Run, predict
from benchmarks.measured import Row, expressed, read_rows
from costmodel.errors import ShardwrightError

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_GROUP = ("layers", "hidden", "heads", "seq_len", "global_batch", "gpus")  # of rankings


class Point(NamedTuple):
    label: str
    measured_s: float
    predicted_s: float

    @property
    def error(self) -> float:
        return self.predicted_s / self.measured_s - 1


def collectives(rows: Sequence[Row], jobs: int) -> tuple[list[Point], str]:
    found, reasons = expressed(rows, Call.of)
    _print_left_out(rows, reasons)
    calls = list(found.values())

    def points(label: Callable[[Call], str], times_s: Sequence[float]) -> list[Point]:
        return [Point(label(x), x.measured_s, t) for x, t in zip(calls, times_s, strict=True)]

    times_s, unseen = predicted_s(calls), points(lambda call: call.system, left_out_s(calls))
    _print_errors("collective", by_kind := points(lambda call: call.kind, times_s))
    _print_errors("size", points(lambda call: _size_class(call.size_bytes), times_s))
    _print_errors("system", points(lambda call: call.system, times_s))
    _print_errors("system, with links fitted to this file's other systems", unseen)
    print(f"median error with each system left out of the fit: {_median_error(unseen):.1%}")
    return by_kind, f"median error of the presets: {_median_error(by_kind):.1%}"


def training(rows: Sequence[Row], jobs: int) -> tuple[list[Point], str]:
    planned = _planned(rows, {}, jobs).values()

    def points(label: Callable[[Run], str]) -> list[Point]:
        return [Point(label(run), run.measured_s, found.time_s) for run, found in planned]

    _print_errors("model", points(lambda run: run.model))
    _print_errors("sequence", points(lambda run: f"{run.sizes.seq_len:6}"))
    _print_errors("recompute", points(lambda run: run.recompute))
    _print_errors("GPU", by_gpu := points(lambda run: run.gpu))
    _print_errors("framework", points(lambda run: run.framework))
    if larger := sum(found.needs_more_memory for _, found in planned):
        print(f"{larger} of these plans need more memory than the GPU has, and are timed anyway.")
    return by_gpu, f"median error of step time: {_median_error(by_gpu):.1%}"


def rankings(rows: Sequence[Row], jobs: int) -> tuple[list[Point], str]:
    planned, losses = _planned(rows, RANKINGS, jobs), []
    print(f"{'model':18}{'batch':>6}{'GPUs':>6}{'plans':>7}  {'predicted fastest':30}slower by")
    timed = (row for row in rows if all(map(row.cells.get, (*_GROUP, "step_time_s"))))
    groups = _grouped(timed, lambda row: (row.text("model", ""), *map(row.count, _GROUP)))
    for group in groups.values():
        if ours := [planned[row.line] for row in group if row.line in planned]:
            run = min(ours, key=lambda pair: pair[1].time_s)[0]
            # A row that we have no plan for can still be the fastest.
            losses.append(run.measured_s / min(row.number("step_time_s") for row in group) - 1)
            data, fsdp, tensor = run.degrees
            plan = f"dp {data * fsdp}, tp {tensor}, pp {run.stages}, {run.micro_batches} micro"
            sizes = f"{run.global_batch:6}{run.gpus:6}{len(group):7}"
            print(f"{run.model:18}{sizes}  {plan:30}{losses[-1]:9.1%}")
    print()
    points = [Point(run.model, run.measured_s, found.time_s) for run, found in planned.values()]
    _print_errors("step time, by model", points)
    print(f"median error of step time {_median_error(points):.1%}, worst pick {max(losses):.1%}")
    return (
        points,
        f"the predicted fastest is slower than the fastest by a mean of {mean(losses):.1%}",
    )


def _planned(
    rows: Sequence[Row], defaults: Mapping[str, str], jobs: int
) -> dict[int, tuple[Run, Prediction]]:
    runs, reasons = expressed(rows, Run.of, defaults)
    print(f"planning {len(runs)} rows", file=sys.stderr)
    planned = {}
    for line, (found,) in zip(runs, predict(list(runs.values()), [{}], jobs), strict=True):
        if math.isnan(found.time_s):
            reasons[line] = found.refusal
        else:
            planned[line] = runs[line], found
    _print_left_out(rows, reasons)
    return planned


def _print_left_out(rows: Sequence[Row], reasons: Mapping[int, str]) -> None:
    print(f"{len(rows) - len(reasons)} of {len(rows)} rows are predicted.")
    for reason, lines in _grouped(sorted(reasons), reasons.__getitem__).items():
        print(f"  Not line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}: {reason}")
    print()
    if len(reasons) == len(rows):
        raise ShardwrightError("none of its rows can be predicted, for the reasons above.")


def _print_errors(title: str, points: Sequence[Point]) -> None:
    print(f"{title:56}{'rows':>5}{'median error':>14}{'bias':>8}{'9 in 10 within':>16}")
    groups = sorted(_grouped(points, lambda point: point.label).items())
    for label, members in *groups, ("all", points):
        sizes = sorted(abs(point.error) for point in members)
        bias, most = median(x.error for x in members), sizes[math.ceil(0.9 * len(sizes)) - 1]
        print(f"  {label:54}{len(sizes):5}{median(sizes):14.1%}{bias:+8.1%}{most:16.1%}")
    print()


def _median_error(points: Iterable[Point]) -> float:
    return median(abs(point.error) for point in points)


def _size_class(size_bytes: float) -> str:
    return ("small, to 64 KiB", "middling, to 16 MiB", "large")[
        (size_bytes > 2**16) + (size_bytes > 2**24)
    ]


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def plot(points: Sequence[Point], title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ShardwrightError("--plot needs matplotlib. Install it with pip.") from None
    figure = Figure(figsize=(3.6, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, members in sorted(_grouped(points, lambda point: point.label).items()):
        _, measured, predicted = zip(*members, strict=True)
        axes.loglog(measured, predicted, ".", markersize=4, alpha=0.7, label=label.replace("$", ""))
    axes.axline((1, 1), (2, 2), color="gray", linewidth=0.6)
    limits = min(min(x[1:]) for x in points) / 2, 2 * max(max(x[1:]) for x in points)
    axes.set(xlim=limits, ylim=limits, xlabel="measured, s", ylabel="predicted, s", title=title)
    axes.legend(fontsize=7)
    try:
        figure.savefig(path, dpi=100)
    except (OSError, ValueError) as error:
        raise ShardwrightError(f"can't write the plot to {path}: {error}") from None


def _kind(columns: Iterable[str]) -> Callable[[Sequence[Row], int], tuple[list[Point], str]]:
    steps = (*_GROUP, "micro_batch", "step_time_s")
    kinds = {
        collectives: ("gpu", "gpus_per_node", "collective", "bytes", "time_us"),
        training: (*steps, "architecture", "vocab", "gpu", "recompute", "precision"),
        rankings: steps,
    }
    present = set(columns)
    kind = training if "recompute" in present or "architecture" in present else rankings
    kind = collectives if "collective" in present or "time_us" in present else kind
    if missing := [column for column in kinds[kind] if column not in present]:
        raise ShardwrightError(
            f"as a file of {kind.__name__}, it lacks the columns {', '.join(missing)}. Name them "
            "in its first line."
        )
    return kind


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--plot", type=Path, help="draw predicted against measured in this file")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes")
    arguments = parser.parse_args(argv)
    try:
        rows = read_rows(arguments.file)
        kind = _kind(rows[0].cells)
        points, verdict = kind(rows, arguments.jobs)
        print(verdict)
        if arguments.plot:
            plot(points, kind.__name__, arguments.plot)
    except ShardwrightError as error:
        print(f"error: {arguments.file}: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
