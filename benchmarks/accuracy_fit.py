"""Fits what training sustains, the host's launch time and the overlap to measured steps."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from benchmarks.accuracy_steps import Prediction, Run
from benchmarks.accuracy_terms import Steps
from costmodel.fitted import FIGURES
from costmodel.presets import presets
from costmodel.regression import Figures, fit

_GENERATIONS = ("A100", "H100")
# Round figures, which the fit is pulled towards. One that no row bears on stays there.
START = {
    "gpu.launch_s": 20e-6,
    "gpu.overlap": 0.85,
    "gpu.memory_efficiency": 0.85,
    **{f"{generation}.sustained": 0.9 for generation in _GENERATIONS},
    "H100.flash_2_share": 0.5,  # its kernel rows are FlashAttention-3's, which no run uses
}
_MOST_ROWS = 150  # that a framework's rows count for together, so that none outweighs the others


class StepFit:
    """Runs that were planned `around` some figures, and their times under others."""

    def __init__(
        self, planned: Sequence[tuple[Run, Prediction]], around: Mapping[str, float] = FIGURES
    ) -> None:
        self.runs, self._around = [run for run, _ in planned], around
        self._steps = Steps([found.terms for _, found in planned if found.terms])
        self.measured_s = np.array([run.measured_s for run in self.runs])
        # The efficiencies are proportional to the shares, so doubling one shows who takes it.
        shares = [name for name in START if not name.endswith(("launch_s", "overlap"))]
        self._takers = {name: self._takes(name) for name in shares}

    def times_s(self, figures: Mapping[str, float]) -> np.ndarray:
        factors = {name: figures[name] / self._around[name] for name in START}
        efficiencies = np.prod([factors[name] ** x for name, x in self._takers.items()], axis=0)
        return self._steps.times_s(efficiencies, factors["gpu.launch_s"], factors["gpu.overlap"])

    def fit(self, uses: Callable[[Run], bool] = lambda run: True) -> Figures:
        chosen = np.array(list(map(uses, self.runs)))
        if not chosen.any():
            return START
        frameworks = [run.framework for run in self.runs if uses(run)]
        counts = Counter(frameworks)
        weights = np.array([min(1, _MOST_ROWS / counts[each]) for each in frameworks])

        def times_s(figures: Figures) -> np.ndarray:
            found: np.ndarray = self.times_s(_possible(figures))[chosen]
            return found

        return _possible(fit(times_s, self.measured_s[chosen], START, weights=weights))

    def left_out_s(self, group: Callable[[Run], Hashable]) -> np.ndarray:
        """Each run's time under figures that were fitted afresh, to the other groups alone."""
        groups, found = list(map(group, self.runs)), np.zeros(len(self.runs))
        for left_out in set(groups):
            figures = self.fit(lambda run: group(run) != left_out)  # noqa: B023
            found += self.times_s(figures) * [each == left_out for each in groups]
        return found

    def _takes(self, name: str) -> np.ndarray:
        both = presets(self._around), presets({**self._around, name: 2 * self._around[name]})
        before, after = (
            np.array([Steps.efficiencies(run.preset_cluster(known).device) for run in self.runs])
            for known in both
        )
        found: np.ndarray = after > before
        return found


def _possible(figures: Figures) -> Figures:
    return {name: min(value, 1.0) for name, value in figures.items()}
