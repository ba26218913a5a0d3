"""`shardwright size` as a user runs it, with `shardwright plan` as the truth."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from costmodel.cluster_file import load_cluster
from shardwright import api
from shardwright.cli import main

JOB = """
import torch, shardwright
from decoder import Decoder, text

job = shardwright.Job(lambda: Decoder(4096, 2048, 16, 2), text(32, 4096, 4096))
small = shardwright.Job(lambda: Decoder(64, 32, 4, 1), text(2, 8, 64))
rows = torch.randn(4, 8), torch.randn(4, 8)
plain = shardwright.Job(lambda: torch.nn.Linear(8, 8), rows, loss_fn=torch.nn.functional.mse_loss)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    return lambda line: (main(line.split()), *capfd.readouterr())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--days 3", "--days needs the amount"),
        ("--tokens 1T --days 0", "above 0"),
        ("--tokens 1T --days nan", "above 0"),
        ("--tokens 1,000", "has a comma"),
        ("--tokens 3X", "100B, 1.5T"),
        ("--gpus H10", "Did you mean 'H100'"),
        ("--gpus cpu", "is no GPU"),
        ("--price 2.5", "as in H100=2.5"),
        ("--price H100=-1", "as in H100=2.5"),
        ("--price H100=2 --price h100=3", "two prices"),
        ("--gpus H100 --price L4=1", "--gpus doesn't"),
        ("--report size.json", "End its name in .html"),
        ("--cluster 8xH100", "No such option"),
        ("--tokens 1T", "looks up token ids"),
        ("--stages 11", "suit none of the counts"),
    ],
)
def test_bad_input_gets_its_cause_and_fix(run, flags, words):
    status, out, err = run(f"size job.py:plain {flags}")
    assert (status, out) == (2, "") and words in err


def test_clusters_are_ranked_by_cost_and_come_from_one_capture(run, monkeypatch):
    captures, capture = [], api.capture
    monkeypatch.setattr(api, "capture", lambda *given: captures.append(1) or capture(*given))
    asked = "--gpus L4,a100,H100 --tokens 2M --price H100=1 --price A100=9"
    status, out, err = run(f"size job.py:small {asked} --json --report size.html")
    rows = json.loads(out)
    assert (status, len(captures)) == (0, 1) and "Planning for 1xL4" in err
    assert [row["cluster"] for row in rows] == ["1xH100", "1xA100-80GB", "1xL4"]
    for row, price in zip(rows, (1, 9, None), strict=True):
        assert row["gpu_hours"] == pytest.approx(2e6 / row["tokens_per_s"] / 3600)
        assert row["days"] == pytest.approx(row["gpu_hours"] / 24)
        assert row["cost"] == (price and pytest.approx(price * row["gpu_hours"]))
    assert Path("size.html").read_text(encoding="utf-8").count("<circle") == 3


@pytest.mark.filterwarnings("ignore:.*fp8")
def test_a_gpu_type_without_the_precision_leaves_the_others_their_rows(run):
    status, out, err = run("size job.py:small --gpus A100,H100 --precision fp8 --json")
    assert (status, [row["gpu"] for row in json.loads(out)]) == (0, ["H100"])
    assert "A100-80GB: precision fp8 needs" in err


def test_what_was_not_asked_is_null(run):
    (row,) = json.loads(run("size job.py:plain --json")[1])
    assert [row[key] for key in ("tokens_per_s", "days", "gpu_hours", "cost")] == [None] * 4
    assert "samples/s" in run("size job.py:plain --price L4=0.5 --report size.html")[1]


def test_a_deadline_beyond_perfect_scaling_is_refused_with_no_search(run):
    status, _, err = run("size job.py:small --tokens 1T --days 0.01")
    assert status == 2 and "even with perfect scaling" in err and "Planning" not in err


def planned(run, gpus, options):
    status, out, _ = run(f"plan job.py --cluster {gpus}xH100 {options} --json")
    return None if status else json.loads(out)


@pytest.mark.slow
def test_a_row_is_what_plan_gives_and_half_the_gpus_miss(run):
    options = "--precision bf16"
    four, two = planned(run, 4, options), planned(run, 2, options)
    days = 1e11 / (0.9 * four["tokens_per_s"]) / 86400
    (row,) = json.loads(run(f"size job.py {options} --tokens 100B --days {days} --json")[1])
    assert row["cluster"] == "4xH100" and 1e11 / two["tokens_per_s"] / 86400 > days
    assert all(row[key] == four[key] for key in ("parallelism", "tokens_per_s", "mfu"))


@pytest.mark.slow
def test_without_a_deadline_it_is_the_smallest_cluster_that_fits(run):
    options = "--precision bf16 --memory 2GiB --no-offload --stages 1"
    (row,) = json.loads(run(f"size job.py {options} --json")[1])
    gpus = int(row["cluster"].removesuffix("xH100"))
    assert planned(run, gpus, options) and not planned(run, gpus // 2, options)


@pytest.mark.slow
def test_a_batch_too_small_for_the_deadline_is_named(run):
    status, out, err = run("size job.py:small --tokens 1B --days 0.5")
    assert (status, out) == (2, "") and "at this batch size" in err and "a larger batch" in err
    assert err.count("Planning for") <= 3


def test_an_uneven_answer_is_set_beside_the_next_even_count(run, monkeypatch):
    """The search is replaced by one plan, scaled: 24 GPUs lose a fifth, and 32 don't."""
    search_of, plans = api.search_of, []

    def scaled(captured, cluster, options):
        plans[:] = plans or [search_of(captured, load_cluster("1xH100"), options)(False)]
        time_s = plans[0].step_time_s / cluster.devices / (0.8 if cluster.devices == 24 else 1)
        program = replace(plans[0].program, time_s=time_s)
        return lambda *_, **__: replace(plans[0], cluster=cluster, program=program)

    monkeypatch.setattr(api, "search_of", scaled)
    (one,) = json.loads(run("size job.py:small --tokens 1B --json")[1])
    _, out, err = run(f"size job.py:small --tokens 1B --days {one['days'] / 18} --json")
    assert [row["cluster"] for row in json.loads(out)] == ["3x8xH100"]
    assert "4x8xH100 is larger than 3x8xH100, and takes 20% fewer GPU-hours" in err
