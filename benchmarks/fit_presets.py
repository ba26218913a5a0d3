"""Fit the GPU presets to times that others measured, and write them to costmodel/fitted.py.

    python -m benchmarks.fit_presets FOLDER [--jobs N]

Links are fitted to the folder's collectives, and kernels to its matmuls and attention. The rest is
fitted to its steps, through the product's plans. Then all is fitted again with parts of the data
left out, and those errors set the range that a plan states.
"""

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks import accuracy_collectives
from benchmarks.accuracy_collectives import Call, fit_links
from benchmarks.accuracy_fit import StepFit
from benchmarks.accuracy_kernels import Kernel, fit_kernels
from benchmarks.accuracy_range import fit_link_factors, fit_range, held
from benchmarks.accuracy_steps import RANKINGS, Prediction, Run, picks, predict
from benchmarks.accuracy_tables import Point, print_errors
from benchmarks.measured import Case, Row, expressed, read_rows
from costmodel import fitted
from costmodel.errors import ShardwrightError
from costmodel.regression import Figures

_STEP_FILES = {"training": {}, "sweep": {}, "rankings": RANKINGS}

Planned = Mapping[str, Sequence[tuple[Run, Prediction]]]  # by file


def fit_steps(planned: Planned, around: Mapping[str, float]) -> Figures:
    """Of runs that were planned `around` these figures. It prints their left-out errors."""
    pairs = [pair for own in planned.values() for pair in own]
    files = np.array([name for name, own in planned.items() for _ in own])
    steps = StepFit(pairs, around)
    counts, times_s = np.array([run.gpus for run in steps.runs]), steps.left_out_s(lambda x: x.gpus)

    def show(title: str, label: Callable[[Run], str], found_s: np.ndarray) -> None:
        rows = zip(files, steps.runs, found_s, strict=True)
        print_errors(title, [Point(f"{x} {label(run)}", run.measured_s, t) for x, run, t in rows])

    show("in the fit", lambda run: "", steps.times_s(figures := steps.fit()))
    for title, group in ("framework", lambda x: x.framework), ("GPU", lambda x: x.gpu[:4]):
        show(f"with each {title} left out", group, steps.left_out_s(group))
    show("with each GPU count left out", lambda run: "", times_s)

    outcomes = [
        (found.exposure._replace(time_s=time_s), run.measured_s)
        for (run, found), time_s in zip(pairs, times_s, strict=True)
    ]
    holds = np.zeros(len(pairs), bool)
    for count in set(counts):  # the range's own figures leave that count out too
        others = [each for each, own in zip(outcomes, counts, strict=True) if own != count]
        holds |= (counts == count) & held(outcomes, {**around, **fit_range(others, around)})
    for name in planned:
        own = np.flatnonzero(files == name)
        losses = picks([(pairs[at][0], pairs[at][1]._replace(time_s=times_s[at])) for at in own])
        loss = f", and {len(losses)} picks lose {np.mean(losses):.1%}" if losses else ""
        print(f"left out, {name}: the range holds {holds[own].mean():.1%}{loss}")
    print(f"left out, all: the range holds {holds.mean():.1%}\n")
    return figures | fit_range(outcomes, around)


def fit_link_errors(calls: Sequence[Call]) -> Figures:
    times_s = accuracy_collectives.left_out_s(calls)
    points = [Point(x.link, x.measured_s, t) for x, t in zip(calls, times_s, strict=True)]
    print_errors("collectives, with each system left out", points)
    return fit_link_factors(calls, times_s)


def write(figures: Figures) -> None:
    rounded = {name: float(f"{value:.3g}") for name, value in sorted(figures.items())}
    lines = [f'    "{name}": {value},\n' for name, value in rounded.items()]
    text = f'"""{fitted.__doc__}"""\n\nFIGURES = {{\n{"".join(lines)}}}\n'
    Path(fitted.__file__).write_text(text, encoding="utf-8")
    print(f"wrote {fitted.__file__}:\n{''.join(lines)}", flush=True)


def read(
    folder: Path, pattern: str, of: Callable[[Row], Case], defaults: Mapping[str, str] | None = None
) -> list[Case]:
    cases: list[Case] = []
    for path in sorted(folder.glob(f"{pattern}.csv")):
        try:
            cases += expressed(read_rows(path), of, defaults)[0].values()
        except ShardwrightError as error:
            sys.exit(f"error: {path}: {error}")
    if not cases:
        sys.exit(
            f"error: {folder / pattern}.csv is missing, or has no rows to fit. "
            "`python -m benchmarks.accuracy FILE` says why."
        )
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    arguments = parser.parse_args()
    folder = arguments.folder
    calls = read(folder, "collectives*", Call.of)
    kernels = [
        x for name in ("gemm", "attention") for x in read(folder, f"kernels_{name}", Kernel.of)
    ]
    runs = {name: read(folder, name, Run.of, defaults) for name, defaults in _STEP_FILES.items()}
    alone = fit_kernels(kernels)
    del alone["gpu.memory_efficiency"]  # steps say more about it than matmuls do
    figures = fitted.FIGURES | fit_links(calls) | fit_link_errors(calls) | alone
    # One step from the figures as they are. After a large change, run this again.
    planned = {
        name: [
            x for x in zip(own, predict(own, figures, arguments.jobs), strict=True) if x[1].terms
        ]
        for name, own in runs.items()
    }
    write(figures | fit_steps(planned, figures))


if __name__ == "__main__":
    main()
