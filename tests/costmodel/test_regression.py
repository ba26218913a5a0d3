import numpy as np
import pytest

from costmodel.regression import fit


def test_figures_are_found_despite_an_outlier_and_an_idle_one_stays():
    sizes = 4.0 ** np.arange(15)
    times = 2e-5 + sizes / 3e9
    times[4] *= 10
    start = {"latency": 1e-3, "bandwidth": 1e8, "idle": 7.0}
    found = fit(lambda x: x["latency"] + sizes / x["bandwidth"], times, start, pull=1e-3)
    assert found == pytest.approx({"latency": 2e-5, "bandwidth": 3e9, "idle": 7.0}, rel=0.02)
