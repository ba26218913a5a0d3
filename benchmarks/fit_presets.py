"""Fit the GPU presets to times that others measured, and write them to costmodel/fitted.py.

    python -m benchmarks.fit_presets FOLDER [--held-out]

FOLDER holds collectives.csv, training.csv and rankings.csv. Links are fitted to the first. Devices
are fitted to a sample of the other two, through the product's plans.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy_collectives import Call, fit_links
from benchmarks.accuracy_steps import RANKINGS, Run, predict
from benchmarks.measured import expressed, read_rows
from costmodel import fitted
from costmodel.errors import ShardwrightError
from costmodel.regression import Figures, fit

_GENERATIONS = ("A100", "H100")
# Round figures, which the fit is pulled towards. One that no row bears on stays there.
START = {
    "gpu.launch_s": 20e-6,
    "gpu.memory_efficiency": 0.85,
    "gpu.overlap": 0.85,
    **{f"{generation}.matmul_efficiency": 0.75 for generation in _GENERATIONS},
    **{f"{generation}.attention_efficiency": 0.45 for generation in _GENERATIONS},
}
_MOST_ROWS = 48  # of each framework, so that none outweighs the others, and planning takes minutes
_NUDGE = 0.85
_MOST_SHARE = 0.95


def sample(runs: Sequence[Run]) -> list[Run]:
    by_framework = defaultdict(list)
    for run in runs:
        by_framework[run.framework].append(run)
    return [
        rows[at]
        for rows in by_framework.values()
        for at in np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(int)
    ]


class Slopes:
    """Each run's time near some figures. Planning is slow, but the time of a plan is close to
    linear in an overhead, in the overlap, and in the inverse of an efficiency."""

    def __init__(self, runs: Sequence[Run], around: Mapping[str, float], jobs: int) -> None:
        nudged = [{**around, name: _NUDGE * around[name]} for name in START]
        found = np.array([[x.time_s for x in xs] for xs in predict(runs, [around, *nudged], jobs)])
        planned = np.isfinite(found).all(axis=1)
        self.runs, found = (
            [run for run, has in zip(runs, planned, strict=True) if has],
            found[planned],
        )
        self._around, self._times_s = _terms(around), found[:, 0]
        steps = np.diag(np.array(list(map(_terms, nudged))) - self._around)
        self._slopes = (found[:, 1:] - found[:, :1]) / steps

    def fit(self, uses: Callable[[Run], bool] = lambda run: True) -> Figures:
        chosen = np.array(list(map(uses, self.runs)))

        def times_s(figures: Figures) -> np.ndarray:
            change_s = self._slopes @ (_terms(_possible(figures)) - self._around)
            found: np.ndarray = np.maximum(self._times_s + change_s, self._times_s / 10)[chosen]
            return found

        found = _possible(fit(times_s, [run.measured_s for run in self.runs if uses(run)], START))
        # As in the presets, a generation that nothing was measured on takes the other's shares.
        for missing, other in _GENERATIONS, _GENERATIONS[::-1]:
            if not any(run.gpu.startswith(missing) for run in self.runs if uses(run)):
                lent = (name for name in START if name.startswith(other))
                found |= {name.replace(other, missing): found[name] for name in lent}
        return found


def _terms(figures: Mapping[str, float]) -> np.ndarray:
    return np.array([figures[name] ** (-1 if "efficiency" in name else 1) for name in START])


def _possible(figures: Figures) -> Figures:
    return {name: min(value, _MOST_SHARE) for name, value in figures.items()}


def report_held_out(slopes: Slopes, links: Figures, jobs: int) -> None:
    groups: dict[str, Callable[[Run], bool]] = {
        name: lambda run, name=name: run.gpu.startswith(name) or run.framework == name  # type: ignore[misc]
        for name in (*_GENERATIONS, "A100-40GB", *sorted({run.framework for run in slopes.runs}))
    }
    print(f"{'left out of the fit':24}{'rows':>6}{'median error':>14}{'bias':>8}")
    for name, is_left_out in groups.items():
        runs = list(filter(is_left_out, slopes.runs))
        if 0 < len(runs) < len(slopes.runs):
            figures = slopes.fit(lambda run: run not in runs)  # noqa: B023
            found = zip(runs, predict(runs, [links | figures], jobs), strict=True)
            errors = [each.time_s / run.measured_s - 1 for run, (each,) in found]
            size, bias = statistics.median(map(abs, errors)), statistics.median(errors)
            print(f"{name:24}{len(runs):6}{size:14.1%}{bias:+8.1%}", flush=True)


def write(figures: Figures) -> None:
    lines = [f'    "{name}": {value:.3g},\n' for name, value in sorted(figures.items())]
    text = f'"""{fitted.__doc__}"""\n\nFIGURES = {{\n{"".join(lines)}}}\n'
    Path(fitted.__file__).write_text(text, encoding="utf-8")
    print(f"wrote {fitted.__file__}:\n{''.join(lines)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--held-out", action="store_true", help="also fit without each group")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8))
    arguments = parser.parse_args()
    runs: list[Run] = []
    try:
        path = arguments.folder / "collectives.csv"
        calls = expressed(read_rows(path), Call.of)[0]
        for name, defaults in ("training.csv", {}), ("rankings.csv", RANKINGS):
            path = arguments.folder / name
            runs += expressed(read_rows(path), Run.of, defaults)[0].values()
    except ShardwrightError as error:
        sys.exit(f"error: {path}: {error}")
    if not calls or not runs:
        sys.exit("error: there are no rows to fit. `python -m benchmarks.accuracy FILE` says why.")
    links = fit_links(list(calls.values()))
    # One step from the figures as they are. After a large change, run this again.
    slopes = Slopes(sample(runs), fitted.FIGURES | links, arguments.jobs)
    write(links | slopes.fit())
    if arguments.held_out:
        report_held_out(slopes, links, arguments.jobs)


if __name__ == "__main__":
    main()
